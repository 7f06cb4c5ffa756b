// `depthwise_pixels`: a depthwise layer whose tensors are both channels-last, towards x or y.
//
//   result[position, :] = bias + sum over the live taps t of  w[t, :] * source[position(t), :]
//
//   1. The weight is rewritten as a row of channels for each tap.
//   2. Each line of results lists its live taps, and sums them from tensor to tensor. A position's
//      channels are vectors as they lie, so nothing is staged, and no padding is multiplied.
#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/live_terms.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {
namespace {

using namespace machine::depthwise_pixels;

struct DepthwisePixels {
  Index block;  // Positions of the last axis in one task.
  double cycles, bytes;
};

// A task is one line of a block. The blocks are outermost, since each has its own list of taps.
class Worker {
 public:
  Worker(const ConvPlan& plan, const DepthwisePixels& blocking, const PixelLine& whole)
      : plan_(plan),
        whole_(whole),
        block_(blocking.block),
        last_(plan.rank - 1),
        to_y_(plan.target == Target::kY),
        result_(to_y_ ? y_view(plan) : x_view(plan)) {
    Extents kernel{};
    for (int a = 0; a < plan.rank; ++a) kernel[a] = plan.axes[a].kernel;
    weight_pitch_ = pitches(plan.rank, kernel, round_up(plan.groups, kRowUnit));
    for (int a = 0; a < last_; ++a) lines_ *= result_.axes[a].size;
  }

  void operator()(Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index first = task / lines_ * block_;
      if (std::exchange(first_, first) != first) list_inner_taps();
      Index at = first * result_.axes[last_].stride;
      outer_.assign(1, Tap{});
      for (Index a = last_ - 1, rest = task % lines_; a >= 0; rest /= result_.axes[a--].size) {
        const Index index = rest % result_.axes[a].size;
        at += index * result_.axes[a].stride;
        grown_.clear();
        for (const Tap& tap : outer_) append_taps(a, index, tap, grown_);
        outer_.swap(grown_);
      }
      PixelLine line = whole_;
      line.result = static_cast<char*>(whole_.result) + at * size_of(plan_.number);
      line.count = starts_.size() - 1, line.position_stride = result_.axes[last_].stride;
      line.outer = outer_.data(), line.outer_end = outer_.data() + outer_.size();
      line.inner = inner_.data(), line.starts = starts_.data();
      dtype_kernels(plan_.number).depthwise_pixels(line);
    }
  }

 private:
  // The taps that reach `index` on axis `a`, each moved by `base`.
  void append_taps(int a, Index index, Tap base, std::vector<Tap>& taps) const {
    const ConvAxis& axis = plan_.axes[a];
    const Terms terms = terms_of(plan_.target, axis, index);
    for (Index t = 0; t < terms.count; ++t) {
      const Index source =
          to_y_ ? source_of(axis.mode, axis.in_size, terms.i + t * terms.i_step) * axis.x_stride
                : axis.y_source(terms.o + t * terms.o_step) * axis.y_stride;
      taps.push_back(
          {base.tile + source, base.weight + (terms.k + t * terms.k_step) * weight_pitch_[a]});
    }
  }

  void list_inner_taps() {
    inner_.clear();
    starts_.assign(1, 0);
    for (Index i = first_; i < lesser(first_ + block_, result_.axes[last_].size); ++i) {
      append_taps(last_, i, {}, inner_);
      starts_.push_back(inner_.size());
    }
  }

  const ConvPlan& plan_;
  const PixelLine& whole_;
  const Index block_;
  const int last_;
  const bool to_y_;
  const TensorView result_;
  Extents weight_pitch_;
  Index lines_ = 1, first_ = -1;
  std::vector<Tap> inner_, outer_, grown_;
  Indices starts_;
};

template <class T>
bool run(const ConvPlan& plan, const DepthwisePixels& blocking, const ConvData& data) {
  // The weights as a row of channels for each tap.
  const Index row = round_up(plan.groups, kRowUnit);
  const Indices offsets = tap_offsets(plan);
  const Scratch<T> weights(offsets.size() * row);
  std::fill_n(weights.get(), offsets.size() * row, T{});
  TapMap(plan.number, offsets, 1, 1, plan.w_in_stride, [&](Index, Index tap) {
    return tap * row;
  }).read(data.w, 0, 1, plan.groups, weights.get());
  std::vector<T> bias = read_bias<T>(plan, data.bias);
  bias.resize(row);

  const bool to_y = plan.target == Target::kY;
  PixelLine whole{to_y ? data.y : data.x, to_y ? data.x : data.y, weights.get(), bias.data()};
  whole.channels = plan.groups;
  const Index length = plan.axes[plan.rank - 1].*target_size(plan.target);
  const Index tasks =
      plan.total(target_size(plan.target)) / length * ceil_div(length, blocking.block);
  parallel_workers(tasks, threads_for(blocking.cycles), 1,
                   [&] { return Worker(plan, blocking, whole); });
  finish_target(plan, data);
  return true;
}

}  // namespace

std::optional<Schedule> schedule_depthwise_pixels(const Request& request) {
  const ConvPlan& plan = request.plan;
  if (plan.target == Target::kW || !plan.depthwise() || plan.groups == 1 || plan.input_slope != 1 ||
      plan.x_channel_stride != 1 || plan.y_channel_stride != 1) {
    return {};
  }
  const ConvAxis& last = plan.axes[plan.rank - 1];
  const Index length = last.*target_size(plan.target), bytes = plan.groups * sum_size(plan.number);
  const Index block = block_size(length, lesser(kBlockBytes / bytes, kBlockTaps / last.kernel), 1);

  double taps = 1;  // For one result.
  for (int a = 0; a < plan.rank; ++a) {
    taps *= plan.axes[a].kernel / (plan.target == Target::kY ? plan.axes[a].stride : 1.0);
  }
  const double results = plan.total(target_size(plan.target));
  const double vectors = ceil_div(plan.groups, lanes_of(plan.number));
  const double weight_bytes = static_cast<double>(bytes) * plan.total(&ConvAxis::kernel);
  const double cycles = results * (vectors * (kStoreCycles + taps) +
                                   std::ceil(vectors / 4) * (kPixelCycles + kTapCycles * taps));
  const DepthwisePixels blocking{
      block,
      kSetupCycles + weight_bytes * kWeightByteCycles + cycles + results / block * kTaskCycles,
      weight_bytes};
  return Schedule{blocking.cycles, blocking.bytes, 0, [&plan, blocking](const ConvData& data) {
                    return plan.number == Number::kFloat64 ? run<double>(plan, blocking, data)
                                                           : run<float>(plan, blocking, data);
                  }};
}

}  // namespace tpe::cpu
