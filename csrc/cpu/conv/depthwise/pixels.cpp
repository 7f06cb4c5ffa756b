// `depthwise_pixels` and `small_groups`: a layer whose tensors are both channels-last, and whose
// groups have one channel, or so few that a vector holds whole groups. For all three operators.
//
//   result[position, c] = bias[c] + sum over the live taps t, and the members j of c's group, of
//                         w[t, j, c] * source[position(t), group(c) + j]
//
//   1. The weight is rewritten as one vector for each tap and member.
//   2. strips.h cuts the last axis into strips, and each line lists its live lines of taps.
//   3. A strip is summed from tensor to tensor. A position's channels are vectors as they lie, so
//      nothing is staged, and no padding is multiplied.
#include <bit>
#include <cmath>

#include "cpu/conv/algorithm.h"
#include "cpu/conv/depthwise/strips.h"
#include "cpu/conv/splits.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {
namespace {

using namespace machine::depthwise_pixels;

// The work is blocks of channels by lines. A line is a stretch of the last axis, and the stretches
// are outermost, since each has its own strips.
struct Blocking {
  explicit Blocking(const ConvPlan& plan)
      : plan(plan),
        along(plan),
        group(plan.x_channels),
        channels(plan.groups * group),
        lanes(lanes_of(plan.number)),
        slots(plan.total(&ConvAxis::kernel) * group),
        block(block_size(
            channels,
            std::clamp(kBlockBytes / sum_size(plan.number) / slots, kLeastChannels, kBlockChannels),
            lanes)),
        blocks(ceil_div(channels, block)),
        stretch(block_size(along.size, kStretchBytes / sum_size(plan.number) / block,
                           along.step() * along.length)),
        rows(plan.total(along.of_y ? &ConvAxis::y_extent : &ConvAxis::x_size) / along.size),
        lines(rows * ceil_div(along.size, stretch)) {}

  Index count(Index index) const { return lesser(block, channels - index * block); }
  Index weights(Index count) const { return round_up(count, lanes) * slots; }
  // What the slots depend on beside the weight's shape.
  Index form() const { return along.classes() * kMostTaps + along.axis.kernel; }

  const ConvPlan& plan;
  StripAxis along;
  Index group, channels, lanes, slots, block, blocks, stretch, rows, lines;
  double cycles = 0;
};

// Moves channels of the weight to and from the slots.
class Slots {
 public:
  explicit Slots(const Blocking& blocking)
      : blocking_(blocking),
        plan_(blocking.plan),
        map_(plan_.number, tap_offsets(plan_), blocking.group, plan_.w_y_stride, plan_.w_x_stride,
             [&, line = blocking.along.axis.kernel](Index member, Index tap) {
               const Index first = (tap / line * blocking.group + member) * line;
               return (first + blocking.along.slot(tap % line)) * blocking.lanes;
             }) {}

  template <class T>
  void read(const void* weight, Index first, Index count, T* to) const {
    const Index lanes = blocking_.lanes, size = blocking_.weights(lanes);
    for (Index c = 0; c < count; c += lanes, to += size) {
      if (count - c < lanes) std::fill_n(to, size, T{});
      map_.read(weight, (first + c) * plan_.w_x_stride, blocking_.group, lesser(lanes, count - c),
                to);
      if (blocking_.along.of_y) swap_members(to);
    }
  }

  template <class T>
  bool write(void* weight, Index first, Index count, const T* from) const {
    const Index lanes = blocking_.lanes;
    bool finite = true;
    for (Index c = 0; c < count; c += lanes, from += blocking_.weights(lanes)) {
      finite &= map_.write(weight, (first + c) * plan_.w_x_stride, blocking_.group,
                           lesser(lanes, count - c), from);
    }
    return finite;
  }

 private:
  // The map puts x's channels in the lanes. Towards y, each group's matrix is transposed.
  template <class T>
  void swap_members(T* vector) const {
    const Index group = blocking_.group, lanes = blocking_.lanes;
    const Index member = blocking_.along.axis.kernel * lanes, size = blocking_.weights(lanes);
    for (T* line = vector; group > 1 && line != vector + size; line += group * member) {
      for (Index i = 1; i < group; ++i) {
        for (Index j = 0; j < i; ++j) {
          for (T* at = line; at != line + member; at += group) {
            std::swap(at[i * member + j], at[j * member + i]);
          }
        }
      }
    }
  }

  const Blocking& blocking_;
  const ConvPlan& plan_;
  const TapMap map_;
};

// Runs the kernel over lines.
class Lines {
 public:
  Lines(const Blocking& blocking, const ConvData& data)
      : blocking_(blocking),
        plan_(blocking.plan),
        data_(data),
        strips_(blocking.along),
        epilogue_(data.epilogue, false) {}

  void set_most_taps(Index taps) { most_taps_ = taps, first_ = -1; }

  void sum(Index line, Index block, void* weights, const void* bias = nullptr) {
    const StripAxis& along = blocking_.along;
    const Index first = line / blocking_.rows * blocking_.stretch;
    const Index end = lesser(first + blocking_.stretch, along.size);
    if (std::exchange(first_, first) != first) strips_.list(first, end, most_taps_);
    const Index row = list_taps(line % blocking_.rows), channel = block * blocking_.block;
    const Index size = size_of(plan_.number);
    const Index stride = along.of_y ? along.axis.y_stride : along.axis.x_stride;
    char* const own = static_cast<char*>(along.of_y ? data_.y : data_.x);
    PixelStrip job{nullptr, static_cast<char*>(along.of_y ? data_.x : data_.y) + channel * size};
    job.bias = bias, job.weights = weights, job.own_step = stride * along.step();
    job.channels = blocking_.count(block), job.group = blocking_.group;
    job.slots = blocking_.slots, job.line_taps = along.axis.kernel;
    job.lines = taps_.data(), job.lines_end = taps_.data() + taps_.size();
    job.columns = strips_.columns.data();
    job.epilogue = epilogue_.early.moved(0, channel * sum_size(plan_.number));
    const DtypeKernels& kernels = dtype_kernels(plan_.number);
    for (const Strips::Strip& strip : strips_.strips) {
      job.own = own + (row + strip.first * stride + channel) * size, job.count = strip.count;
      job.runs = strips_.runs.data() + strip.runs;
      job.runs_end = strips_.runs.data() + strip.runs_end;
      (plan_.target == Target::kW ? kernels.strip_to_weights : kernels.strip_to_results)(job);
    }
    if (epilogue_.late.is_idle()) return;
    const Run run{row + first * stride, end - first};
    finish_pixels(epilogue_.late, plan_.number, own, &run, 1, stride, channel, job.channels);
  }

 private:
  // Returns where the row starts.
  Index list_taps(Index row) {
    const bool of_y = blocking_.along.of_y;
    Index start = 0, pitch = blocking_.along.axis.kernel * blocking_.group;
    taps_.assign(1, Tap{});
    for (int a = plan_.rank - 2; a >= 0; pitch *= plan_.axes[a--].kernel) {
      const ConvAxis& axis = plan_.axes[a];
      const Index size = of_y ? axis.y_extent : axis.x_size, index = floor_mod(row, size);
      start += index * (of_y ? axis.y_stride : axis.x_stride), row = floor_div(row, size);
      const Terms terms = terms_of(of_y ? Target::kY : Target::kX, axis, index);
      grown_.clear();
      for (Index t = 0; t < terms.count; ++t) {
        const Index source =
            of_y ? source_of(axis.mode, axis.x_size, terms.i + t * terms.i_step) * axis.x_stride
                 : axis.y_source(terms.o + t * terms.o_step) * axis.y_stride;
        for (const Tap& tap : taps_) {
          grown_.push_back({tap.tile + source, tap.weight + (terms.k + t * terms.k_step) * pitch});
        }
      }
      taps_.swap(grown_);
    }
    return start;
  }

  const Blocking& blocking_;
  const ConvPlan& plan_;
  const ConvData& data_;
  Strips strips_;
  const SplitEpilogue epilogue_;
  std::vector<Tap> taps_, grown_;
  Index first_ = -1, most_taps_ = blocking_.along.most_taps;
};

template <class T>
void to_results(const Blocking& blocking, const ConvData& data, const T* packed) {
  std::vector<T> bias = read_bias<T>(blocking.plan, data.bias);
  bias.resize(blocking.channels + kRowUnit);
  const auto slots = packed ? std::nullopt : std::optional<Slots>(blocking);
  parallel_workers(blocking.blocks * blocking.lines, threads_for(blocking.cycles), 1, [&] {
    return [&, lines = Lines(blocking, data), held = Index{-1},
            own = Scratch<T>(packed ? 0 : blocking.weights(blocking.block))](Index task,
                                                                             Index end) mutable {
      for (; task < end; ++task) {
        const Index block = task / blocking.lines, first = block * blocking.block;
        if (slots && std::exchange(held, block) != block) {
          slots->read(data.w, first, blocking.count(block), own.get());
        }
        T* const weights = packed ? const_cast<T*>(packed) + blocking.weights(first) : own.get();
        lines.sum(task % blocking.lines, block, weights, &bias[first]);
      }
    };
  });
}

template <class T>
void to_weights(const Blocking& blocking, const ConvData& data) {
  using namespace machine::splits;
  if (data.bias) sum_bias(blocking.plan, data);
  const Slots slots(blocking);
  const Index size = blocking.weights(blocking.block);
  const double most = std::min({kTasks / blocking.blocks, blocking.lines / kSplitLines,
                                kPartialBytes / sizeof(T) / size / blocking.blocks});
  const Index splits = std::bit_floor(static_cast<uint64_t>(std::max(most, 1.0)));
  const auto make_worker = [&] {
    return [&, lines = Lines(blocking, data), running = Scratch<T>(size)](
               Index split, Index block, T* sums, const auto& keep) mutable {
      const auto sum = [&] {
        const Index first = split * blocking.lines / splits;
        const Index end = (split + 1) * blocking.lines / splits;
        for (Index start = first; start < end; start += kSummedLines) {
          T* const part = start == first ? sums : running.get();
          std::fill_n(part, size, T{});
          for (Index line = start; line < lesser(start + kSummedLines, end); ++line) {
            lines.sum(line, block, part);
          }
          for (Index i = 0; part != sums && i < size; ++i) sums[i] += part[i];
        }
        return keep();
      };
      if (sum()) return;
      // A short strip multiplies its last columns by zeros, unless each run has a single tap.
      lines.set_most_taps(1), sum(), lines.set_most_taps(blocking.along.most_taps);
    };
  };
  sum_splits<T>(blocking.blocks, splits, size, threads_for(blocking.cycles), make_worker,
                [&](Index block, const T* sums) {
                  return slots.write(data.w, block * blocking.block, blocking.count(block), sums);
                });
}

double estimate(const Blocking& blocking, bool packed) {
  const ConvPlan& plan = blocking.plan;
  const StripAxis& along = blocking.along;
  const double step = std::min(along.step(), along.size), each = along.size / step;
  const double strips = step * std::ceil(each / along.length), length = along.size / strips;
  const double runs = along.classes() * ceil_div(along.taps_in(0), along.most_taps);
  const double taps = along.axis.kernel, share = along.of_y ? 1.0 / along.axis.stride : 1;
  const double columns = runs * (length - 1) + taps;
  const double products = taps * std::min<double>(length + taps / runs / 2, along.length);
  const double pick = blocking.group == 1           ? 0
                      : kernels().vector_bytes > 16 ? kPickCycles
                                                    : kScalarPickCycles;
  const double line = runs * (kRunCycles + kColumnCycles * length) + pick * columns +
                      kProductCycles * products + taps * (plan.target == Target::kW ? 2 : 0.5);
  const double lines = live_pairs(plan) / std::max(live_pairs(along.axis), 1.0);
  const double vectors = ceil_div(blocking.channels, blocking.lanes);
  return kSetupCycles + !packed * kWeightCycles * blocking.weights(blocking.channels) +
         blocking.blocks * (kLineCycles * blocking.lines + kStripCycles * blocking.rows * strips) +
         vectors * (lines * blocking.group * strips * share * line +
                    blocking.rows * (kStoreCycles * along.size + kVectorCycles * strips));
}

template <class T>
Schedule schedule_in(const Blocking& blocking, const PackedWeight* packed) {
  Schedule schedule{blocking.cycles, 1.0 * sizeof(T) * blocking.weights(blocking.block)};
  // No zero stands in for a term, so results that are not finite are right.
  schedule.run = [blocking, from = packed ? packed->data : nullptr](const ConvData& data) {
    blocking.plan.target == Target::kW ? to_weights<T>(blocking, data)
                                       : to_results(blocking, data, static_cast<const T*>(from));
    return true;
  };
  if (!packed) return schedule;
  schedule.form = blocking.form();
  schedule.packed_bytes = sizeof(T) * blocking.weights(blocking.channels);
  schedule.pack = [blocking](const void* weight, void* to) {
    Slots(blocking).read(weight, 0, blocking.channels, static_cast<T*>(to));
  };
  return schedule;
}

std::optional<Schedule> schedule(const Request& request) {
  const ConvPlan& plan = request.plan;
  if (plan.groups == 1 || plan.groups * plan.x_channels < lanes_of(plan.number) ||
      plan.x_channels != plan.y_channels || plan.input_slope != 1 ||
      lanes_of(plan.number) % plan.x_channels != 0 || plan.x_channel_stride != 1 ||
      plan.y_channel_stride != 1 || plan.total(&ConvAxis::kernel) >= kMostTaps) {
    return {};
  }
  for (const ConvAxis* axis = plan.axes; axis != plan.axes + plan.rank; ++axis) {
    if (plan.target == Target::kW && axis->mode != Mode::kConstant) return {};
  }
  const ConvAxis& last = plan.axes[plan.rank - 1];
  if (greater(last.stride, last.dilation) > kMostClasses) return {};
  Blocking blocking(plan);
  const PackedWeight* const packed = request.packed;
  if (packed && packed->form != PackedWeight::kAnyForm && packed->form != blocking.form())
    return {};
  blocking.cycles = estimate(blocking, packed);
  return plan.number == Number::kFloat64 ? schedule_in<double>(blocking, packed)
                                         : schedule_in<float>(blocking, packed);
}

}  // namespace

std::optional<Schedule> schedule_depthwise_pixels(const Request& request) {
  return request.plan.depthwise() ? schedule(request) : std::nullopt;
}

std::optional<Schedule> schedule_small_groups(const Request& request) {
  return request.plan.depthwise() ? std::nullopt : schedule(request);
}

}  // namespace tpe::cpu
