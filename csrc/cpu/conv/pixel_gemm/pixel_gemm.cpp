// `pixel_gemm`: a dense layer whose tensors are both channels-last, towards x or y.
//
//   result[position, :] = bias + sum over the live taps t of  source[position(t), :] * w[t, :, :]
//
//   1. The weight is packed as panels of result channels.
//   2. parts.h groups the positions of a box by their live taps.
//   3. Each part is one GEMM from tensor to tensor. A position's channels are a row as they lie, so
//      nothing is staged, and no padding is multiplied.
#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/pixel_gemm/parts.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {
namespace {

using namespace machine::pixel_gemm;

// A task is a box of positions, a group, and a block of its panels.
struct Blocking {
  explicit Blocking(const ConvPlan& plan)
      : to_y(plan.target == Target::kY),
        sources(to_y ? plan.in_channels : plan.out_channels),
        results(to_y ? plan.out_channels : plan.in_channels),
        lanes(lanes_of(plan.number)),
        width(panel_width(plan.number)),
        whole(results / lanes * lanes),
        whole_panels(ceil_div(whole, width)),
        panels(whole_panels + (whole < results)),
        block(greater(kBlockChannels / width, 1)),
        blocks(ceil_div(whole_panels, block)),
        panel_size(plan.total(&ConvAxis::kernel) * sources * width) {}

  // The channels of a panel. What whole vectors leave is one more vector, which overlaps the last.
  Index first(Index panel) const { return panel < whole_panels ? panel * width : results - lanes; }
  Index count(Index panel) const {
    return panel < whole_panels ? lesser(width, whole - panel * width) : lanes;
  }

  bool to_y;
  Index sources, results, lanes, width, whole, whole_panels, panels, block, blocks, panel_size;
  Tiling tiling;
  double cycles = 0;
};

// What all threads read.
template <class T>
struct Job {
  Job(const ConvPlan& plan, const Blocking& blocking, const ConvData& data)
      : plan(plan),
        blocking(blocking),
        data(data),
        bias(read_bias<T>(plan, data.bias)),
        taps(
            plan.number, tap_offsets(plan), blocking.sources,
            blocking.to_y ? plan.w_in_stride : plan.w_out_stride, result_stride(),
            [&](Index row, Index tap) { return (tap * blocking.sources + row) * blocking.width; }) {
  }

  Index result_stride() const { return blocking.to_y ? plan.w_out_stride : plan.w_in_stride; }
  void pack(Index group, Index panel, T* to) const {
    const Index first =
        group * plan.in_channels * plan.w_in_stride + blocking.first(panel) * result_stride();
    taps.read(data.w, first, blocking.sources, blocking.count(panel), to);
  }

  const ConvPlan& plan;
  const Blocking& blocking;
  const ConvData& data;
  const std::vector<T> bias;
  const TapMap taps;
  const T* packed = nullptr;  // Null where there is one box, so that each panel is used once.
};

template <class T>
class Worker {
 public:
  explicit Worker(const Job<T>& job)
      : job_(job),
        blocking_(job.blocking),
        parts_(job.plan),
        own_panel_(job.packed ? 0 : blocking_.panel_size) {}

  void operator()(Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index block = task % blocking_.blocks,
                  group = task / blocking_.blocks % job_.plan.groups;
      const Index box = task / blocking_.blocks / job_.plan.groups;
      if (std::exchange(box_, box) != box) parts_.move_to(blocking_.tiling.box(box));
      const Index first = block * blocking_.block;
      const Index last = block + 1 < blocking_.blocks ? first + blocking_.block : blocking_.panels;
      for (Index panel = first; panel < last; ++panel) multiply(group, panel);
      if (job_.data.epilogue) {
        const Index channel = blocking_.first(first);
        finish(group * blocking_.results + channel,
               blocking_.first(last - 1) + blocking_.count(last - 1) - channel);
      }
    }
  }

 private:
  T* result() const { return static_cast<T*>(blocking_.to_y ? job_.data.y : job_.data.x); }

  void multiply(Index group, Index panel) {
    const Index channel = group * blocking_.results + blocking_.first(panel);
    if (!job_.packed) job_.pack(group, panel, own_panel_.get());
    Gemm<T> gemm{0, blocking_.count(panel)};
    gemm.a = static_cast<const T*>(blocking_.to_y ? job_.data.x : job_.data.y) +
             group * blocking_.sources;
    gemm.b = job_.packed ? job_.packed + (group * blocking_.panels + panel) * blocking_.panel_size
                         : own_panel_.get();
    gemm.b_step = blocking_.width, gemm.c = result() + channel;
    gemm.column_bias = job_.bias.empty() ? nullptr : &job_.bias[channel];
    for (const Part& part : parts_) {
      gemm.m = part.results.size(), gemm.rows = part.sources.data(),
      gemm.c_rows = part.results.data();
      gemm.ranges = part.ranges.data(), gemm.count = part.ranges.size();
      math_kernels<T>().gemm(gemm);
    }
  }

  void finish(Index channel, Index channels) {
    runs_.clear();
    const ConvAxis& last = job_.plan.axes[job_.plan.rank - 1];
    const Index stride = blocking_.to_y ? last.y_stride : last.x_stride;
    for (const Part& part : parts_) {
      for (Index at : part.results) extend_runs(runs_, at, 1, stride);
    }
    finish_pixels(*job_.data.epilogue, job_.plan.number, result(), runs_.data(), runs_.size(),
                  stride, channel, channels);
  }

  const Job<T>& job_;
  const Blocking& blocking_;
  Parts parts_;
  Scratch<T> own_panel_;
  std::vector<Run> runs_;
  Index box_ = -1;
};

// No zero stands in for a term, so results that are not finite are right.
template <class T>
bool run(const ConvPlan& plan, Blocking blocking, const ConvData& data) {
  const Index threads = threads_for(blocking.cycles), per_box = plan.groups * blocking.blocks;
  blocking.tiling.spread(per_box, threads);
  Job<T> job(plan, blocking, data);
  const Index panels = blocking.tiling.count() > 1 ? plan.groups * blocking.panels : 0;
  const Scratch<T> packed(panels * blocking.panel_size);
  parallel(panels, threads_for(panels * blocking.panel_size / 2.0), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      job.pack(i / blocking.panels, i % blocking.panels, packed.get() + i * blocking.panel_size);
    }
  });
  if (panels > 0) job.packed = packed.get();
  parallel_workers(blocking.tiling.count() * per_box, threads, per_box,
                   [&] { return Worker<T>(job); });
  return true;
}

bool applies(const ConvPlan& plan) {
  const bool to_y = plan.target == Target::kY;
  const Index sources = to_y ? plan.in_channels : plan.out_channels;
  double taps = 1, phases = 1;
  for (const ConvAxis* axis = plan.axes; axis != plan.axes + plan.rank; ++axis) {
    if (axis->mode != Mode::kConstant || axis->y_mode != Mode::kConstant) return false;
    taps *= axis->kernel, phases *= axis->stride;
  }
  return plan.target != Target::kW && size_of(plan.number) == sum_size(plan.number) &&
         plan.input_slope == 1 &&
         (to_y ? plan.out_channels : plan.in_channels) >= lanes_of(plan.number) &&
         (to_y ? plan.y_channel_stride : plan.x_channel_stride) == 1 &&
         ((to_y ? plan.x_channel_stride : plan.y_channel_stride) == 1 ||
          sources * plan.groups == 1) &&
         std::max(taps, phases) <= kMostTaps && taps * sources <= kMostDepth;
}

double estimate(const ConvPlan& plan, const Blocking& blocking) {
  // A box is cut wherever a tap starts or stops meeting the source.
  double parts = 1, results = 1;
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    const Index size = axis.*target_size(plan.target), step = blocking.to_y ? axis.stride : 1;
    const double boxes = ceil_div(size, step * blocking.tiling.size()[a]);
    const double dead = blocking.to_y ? size * 1.0 * axis.kernel / step - live_pairs(axis)
                                      : size * 1.0 * axis.kernel - live_pairs(axis);
    parts *= std::min<double>(size, boxes * step + std::clamp<double>(dead, 0, axis.kernel - 1));
    results *= size;
  }
  const double depth = live_pairs(plan) / results * blocking.sources;
  const ConvAxis& last = plan.axes[plan.rank - 1];
  const bool joins = !blocking.to_y && last.dilation == 1 && last.y_stride == blocking.sources;
  const double ranges = depth / blocking.sources / (joins ? last.kernel : 1);
  const auto product = [&](Index columns) {
    return gemm_cycles(plan.number, results / parts, columns, depth, ranges,
                       machine::gemm::kIndirectRows);
  };
  const double each_part = product(blocking.whole) +
                           (blocking.whole < blocking.results ? product(1) : 0) +
                           blocking.panels * kCallCycles;
  const double weight_bytes =
      1.0 * size_of(plan.number) * plan.groups * blocking.panels * blocking.panel_size;
  const double passes =
      weight_bytes > kNearWeightBytes ? 1 + kStreamWait * blocking.tiling.count() : 0;
  return kSetupCycles + parts * (plan.groups * kScale * each_part + kPartCycles) +
         results * kPositionCycles +
         weight_bytes * (kPackCycles + passes * machine::kFarByteCycles) +
         kRowCycles * blocking.panel_size / blocking.width;
}

}  // namespace

std::optional<Schedule> schedule_pixel_gemm(const Request& request) {
  const ConvPlan& plan = request.plan;
  if (!applies(plan)) return {};
  Blocking blocking(plan);
  Extents extent{}, unit{};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    extent[a] = blocking.to_y ? ceil_div(axis.out_size, axis.stride) : axis.in_size, unit[a] = 1;
  }
  const double size = size_of(plan.number);
  const double read = size * blocking.sources * (blocking.to_y ? 1 : plan.total(&ConvAxis::stride));
  blocking.tiling = Tiling(plan.rank, extent, {}, unit);
  blocking.tiling.fit(std::clamp(kBoxBytes / read, kLeastPositions, kMostPositions));
  blocking.cycles = estimate(plan, blocking);
  const double panel_bytes = size * blocking.panel_size;
  return Schedule{blocking.cycles, panel_bytes, panel_bytes * plan.groups * blocking.panels,
                  [&plan, blocking](const ConvData& data) {
                    return plan.number == Number::kFloat64 ? run<double>(plan, blocking, data)
                                                           : run<float>(plan, blocking, data);
                  }};
}

}  // namespace tpe::cpu
