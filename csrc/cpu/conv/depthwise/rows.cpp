// `depthwise_rows`: groups of very few channels, towards x or y, with vectors along the last axis.
// For each phase r of a line of results,
//
//   result[q * stride + r] = bias + sum over the phase's taps t of  w[t] * tile[q + shift(t)]
//
//   1. A few groups of the source are staged as a planar tile that fits the first-level cache.
//   2. Each line sums its taps in registers, and interleaves its phases straight into the tensor.
//      There is too little to multiply for a tile of results to pay.
#include <atomic>

#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {
namespace {

using namespace machine::depthwise_rows;

struct DepthwiseRows {
  const Phases* phases;
  Tiling tiling;
  Index group_block;  // Groups that are staged together.
  double cycles, bytes;
};

// The kernel reads up to four whole vectors past a line's end.
constexpr Index kSlack = 4 * kRowUnit;

struct Sides {
  Sides(const ConvPlan& plan, const Phases& phases)
      : from_y(plan.target == Target::kX),
        source(from_y ? y_view(plan, phases.anchor) : x_view(plan)),
        result(from_y ? x_view(plan) : y_view(plan, phases.anchor)),
        source_channels(from_y ? plan.y_channels : plan.x_channels),
        result_channels(from_y ? plan.x_channels : plan.y_channels),
        source_phases(from_y ? phases.phases.size() : 1) {}

  const bool from_y;
  const TensorView source, result;
  const Index source_channels, result_channels, source_phases;
};

// What all threads read.
struct Job : Sides {
  Job(const ConvPlan& plan, const DepthwiseRows& blocking, const Tiling& tiling)
      : Sides(plan, *blocking.phases), weight_taps(tap_offsets(plan)) {
    const Phases& phases = *blocking.phases;
    const Index channels = blocking.group_block * source_channels;
    Indices slots(source_phases);
    for (Index phase = 0; phase < source_phases; ++phase) slots[phase] = phase * channels;
    source_tile =
        tile_layout(true, plan.rank, tiling.size_with_halo(), source_phases * channels, slots);
    source_tile.size += kSlack;

    const Index count = weight_taps.size();
    const Indices tap_phases = phases.tap_phases();
    std::vector<std::vector<Tap>> lists(from_y ? 1 : phases.phases.size());
    for (Index t = 0; t < count; ++t) {
      const Extents by = phases.displacement(phases.shifts[phases.taps[t].of], from_y);
      const Index at =
          dot(plan.rank, by, source_tile.pitch) + source_tile.phases[from_y ? tap_phases[t] : 0];
      for (Index c = 0; c < source_channels; ++c) {
        lists[from_y ? 0 : tap_phases[t]].push_back(
            {at + c * source_tile.plane, c * (from_y ? 1 : plan.y_channels) * count + t});
      }
    }
    const Index stride = result.axes[plan.rank - 1].phases;
    for (size_t phase = 0; phase < lists.size(); phase += stride) add_line(&lists[phase], stride);
    starts.push_back(taps.size());
  }

  // Appends the taps of one line's phases, as DepthwiseLines wants them.
  void add_line(std::vector<Tap>* lists, Index stride) {
    const auto by_source = [](const Tap& a, const Tap& b) { return a.tile < b.tile; };
    // The order of a sum must not depend on the tile's pitches, so only copies are sorted.
    std::vector<std::vector<Tap>> sorted(lists, lists + stride);
    for (std::vector<Tap>& list : sorted) std::sort(list.begin(), list.end(), by_source);
    const auto is_shared = [&](const Tap& tap) {
      return stride > 1 && std::all_of(sorted.begin(), sorted.end(), [&](const auto& list) {
               return std::binary_search(list.begin(), list.end(), tap, by_source);
             });
    };
    starts.push_back(taps.size());
    for (const Tap& tap : lists[0]) {
      if (!is_shared(tap)) continue;
      for (const std::vector<Tap>& list : sorted) {
        taps.push_back(*std::lower_bound(list.begin(), list.end(), tap, by_source));
      }
    }
    for (Index r = 0; r < stride; ++r) {
      starts.insert(starts.end(), r == 0 ? 1 : 2, taps.size());
      std::remove_copy_if(lists[r].begin(), lists[r].end(), std::back_inserter(taps), is_shared);
    }
  }

  const Indices weight_taps;
  TileLayout source_tile;
  std::vector<Tap> taps;
  Indices starts;
};

// The weight as a contiguous array of T. It is usually one already.
template <class T>
const T* dense_weights(const ConvPlan& plan, const Job& job, const void* weight,
                       std::vector<T>& copy) {
  const Index taps = job.weight_taps.size(), row = plan.y_channels * taps;
  bool dense = plan.w_x_stride == row && size_of(plan.number) == sizeof(T) &&
               (plan.y_channels == 1 || plan.w_y_stride == taps);
  for (Index t = 0; t < taps; ++t) dense &= job.weight_taps[t] == t;
  if (dense) return static_cast<const T*>(weight);
  const Index rows = plan.groups * plan.x_channels;
  const TapMap map(plan.number, job.weight_taps, rows, plan.w_x_stride, 0,
                   [&](Index in, Index tap) { return in * row + tap; });
  copy.resize(rows * row);
  for (Index out = 0; out < plan.y_channels; ++out) {
    map.read(weight, out * plan.w_y_stride, rows, 1, &copy[out * taps]);
  }
  return copy.data();
}

template <class T>
bool run(const ConvPlan& plan, const DepthwiseRows& blocking, const ConvData& data) {
  const Index blocks = ceil_div(plan.groups, blocking.group_block);
  const Index threads = threads_for(blocking.cycles);
  Tiling tiling = blocking.tiling;
  tiling.balance(blocks, threads);
  const Job job(plan, blocking, tiling);
  std::vector<T> copy;
  const T* weights = dense_weights(plan, job, data.w, copy);
  const std::vector<T> bias = read_bias<T>(plan, data.bias);
  const char* source_data = static_cast<const char*>(job.from_y ? data.y : data.x);
  char* result_data = static_cast<char*>(job.from_y ? data.x : data.y);
  const Index size = size_of(plan.number), taps = job.weight_taps.size();

  DepthwiseLines shared{};
  shared.stride = job.result.axes[plan.rank - 1].phases;
  shared.taps = job.taps.data(), shared.starts = job.starts.data();
  shared.channels = job.result_channels, shared.channel_stride = job.result.channel_stride;
  shared.tile_group_step = job.source_channels * job.source_tile.plane;
  shared.weight_group_step = plan.x_channels * plan.y_channels * taps;
  shared.weight_step = (job.from_y ? plan.y_channels : 1) * taps;
  shared.upcoming_bytes =
      (size * job.source_channels * job.source_phases << DepthwiseLines::kFraction) /
      (job.result_channels * (job.starts.size() / 2));

  std::atomic<bool> finite{true};
  parallel_workers(tiling.count() * blocks, threads, 1, [&] {
    return [&, source = TileMap(job.source, job.source_tile),
            result = TileMap(job.result, job.source_tile),
            tile = SourceTile<T>(job.source_tile)](Index begin, Index end) mutable {
      DepthwiseLines lines = shared;
      lines.tile = tile.get();
      for (Index task = begin, block = begin % blocks; task < end; ++task, ++block) {
        if (task == begin || block == blocks) {
          const Box box = tiling.box(task / blocks);
          source.move_to(blocking.phases->source_box(box, job.from_y));
          result.move_to(box);
          lines.lines = result.lines().data(), lines.count = result.lines().size();
          block %= blocks;
        }
        const Index group = block * blocking.group_block;
        lines.groups = lesser(blocking.group_block, plan.groups - group);
        tile.read(source, source_data, group * job.source_channels,
                  lines.groups * job.source_channels);
        lines.tensor = result_data + result.channel_offset(group * job.result_channels);
        lines.weights = weights + group * lines.weight_group_step;
        lines.bias = bias.empty() ? nullptr : &bias[group * job.result_channels];
        lines.upcoming =
            source_data + source.channel_offset((group + lines.groups) * job.source_channels);
        if (!dtype_kernels(plan.number).depthwise_lines(lines)) finite = false;
        result.finish(result_data, group * job.result_channels, lines.groups * job.result_channels,
                      data.epilogue);
      }
    };
  });
  return finite;
}

}  // namespace

std::optional<Schedule> schedule_depthwise_rows(const Request& request) {
  const ConvPlan& plan = request.plan;
  if (plan.target == Target::kW || !request.phases.tightest()) return {};
  const Phases& phases = *request.phases.tightest();
  const Index taps = phases.taps.size();
  if (plan.x_channels * plan.y_channels > kMaxGroupWeights / taps) return {};
  const Sides sides(plan, phases);
  const TensorView::Axis& last = sides.result.axes[plan.rank - 1];
  if (last.stride != 1 || last.phases > 4) return {};

  Extents unit;
  unit.fill(1);
  DepthwiseRows blocking{&phases, phases.tiling(plan, unit)};
  const double position_bytes = sum_size(plan.number) * sides.source_channels * sides.source_phases;
  blocking.tiling.fit(std::clamp(phases.least_positions(), kTileBytes / position_bytes,
                                 kHaloTiles * kTileBytes / position_bytes));
  const Extents &size = blocking.tiling.size(), outer = blocking.tiling.size_with_halo();
  const double group_bytes = (volume(plan.rank, outer) + 2 * kRowUnit) * position_bytes;
  blocking.group_block = block_size(plan.groups, std::max(kTileBytes / group_bytes, 1.0), 1);
  blocking.bytes = group_bytes * blocking.group_block;
  if (blocking.bytes > machine::kMaxTileBytes) return {};

  const Index steps = size[plan.rank - 1], vectors = ceil_div(steps, lanes_of(plan.number));
  const double lines = volume(plan.rank, size) / steps * sides.result_channels;
  const double result_phases = sides.from_y ? 1 : phases.phases.size();
  const double line_cycles =
      taps * sides.source_channels * (kLoadCycles * vectors + kTapCycles * ceil_div(vectors, 4)) +
      result_phases * (vectors * (1 + last.phases) + kLineCycles);
  const Index channels = blocking.group_block * sides.source_channels;
  blocking.cycles =
      kSetupCycles + blocking.tiling.count() * ceil_div(plan.groups, blocking.group_block) *
                         (kTaskCycles + staging_cycles(sides.source, true, outer, channels) +
                          blocking.group_block * lines * line_cycles);
  return Schedule{blocking.cycles, blocking.bytes, 0, [&plan, blocking](const ConvData& data) {
                    return plan.number == Number::kFloat64 ? run<double>(plan, blocking, data)
                                                           : run<float>(plan, blocking, data);
                  }};
}

}  // namespace tpe::cpu
