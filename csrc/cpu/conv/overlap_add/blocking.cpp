#include <numeric>

#include "cpu/conv/cost.h"
#include "cpu/conv/overlap_add/blocking.h"
#include "cpu/conv/splits.h"

namespace tpe::cpu {
namespace {

using namespace machine::overlap_add;
using machine::kFarByteCycles;
using machine::kMaxTileBytes;

bool has_taps_inner(const ConvPlan& plan) {
  Index stride = 1;
  for (int a = plan.rank - 1; a > 0; stride *= plan.axes[a--].kernel) {
    if (plan.axes[a].kernel > 1 && plan.axes[a].w_stride != stride) return false;
  }
  return stride > 1 && (plan.y_channels == 1 || plan.w_y_stride == stride);
}

void choose_blocks(const ConvPlan& plan, OverlapBlocking& blocking, bool few) {
  const Index columns = few || plan.target == Target::kX ? kWideColumns : kColumns;
  // Several blocks, where that leaves them wide enough, are easier to share evenly.
  const Index wanted =
      std::clamp<Index>(plan.y_channels * blocking.taps / kWantedBlocks, kNarrowColumns, columns);
  // A weight that is read in place has to be cut between whole vectors.
  const Index unit = !blocking.taps_inner ? kRowUnit
                     : few                ? kRowUnit / std::gcd(blocking.taps, kRowUnit)
                                          : 1;
  blocking.out_block = block_size(
      plan.y_channels, (plan.target == Target::kX ? columns : wanted) / blocking.taps, unit);
  const Index room =
      (plan.target == Target::kY ? kPanelBytes / 2 : kPanelBytes) / sum_size(plan.number);
  const bool whole_vectors = plan.y_channels * blocking.taps % kRowUnit == 0;
  blocking.in_place =
      blocking.taps_inner && size_of(plan.number) > 2 &&
      (plan.target == Target::kX || (few && whole_vectors && plan.target == Target::kY));
  blocking.panel_columns = plan.target == Target::kY && blocking.taps_inner
                               ? block_size(blocking.columns(), columns, kRowUnit)
                               : blocking.columns();
  blocking.panel_rows = block_size(
      plan.x_channels,
      few && plan.target != Target::kW ? kShortPanelRows : room / blocking.panel_columns, 4);
  blocking.in_block =
      plan.target == Target::kY ? plan.x_channels
      : plan.target == Target::kW
          ? blocking.panel_rows
          : block_size(plan.x_channels, few ? kFewResultChannels : kResultChannels, kRowUnit);
}

double tile_cycles(const ConvPlan& plan, const OverlapBlocking& blocking,
                   const OverlapBoxes& boxes) {
  const double positions = volume(plan.rank, boxes.x.size), in = blocking.in_block;
  const Index columns = blocking.columns(), lanes = lanes_of(plan.number);
  const ConvAxis& last = plan.axes[plan.rank - 1];
  const Index run = !blocking.taps_inner ? blocking.out_block
                    : last.dilation == 1 ? last.kernel
                                         : 1;
  const double scattering =
      positions * columns / run * (kRunCycles + kVectorCycles * ceil_div(run, lanes));
  const double staging =
      staging_cycles(y_view(plan), blocking.taps_inner, boxes.y.size, blocking.out_block);
  const double panels = std::ceil(in / blocking.panel_rows);
  const double multiplying =
      plan.target == Target::kY ? panels * gemm_cycles(plan.number, positions, columns, in / panels,
                                                       1, machine::gemm::kIndirectRows)
      : plan.target == Target::kX
          ? dots_cycles(plan.number, positions, in, columns, 1)
          : gemm_cycles(plan.number, in, columns, positions, 1, machine::gemm::kAdjacentRows);
  return kTileCycles + kCol2ImScale * scattering + kStagingScale * staging +
         (plan.target == Target::kX ? kDotsScale : kGemmScale) * multiplying;
}

}  // namespace

OverlapBoxes overlap_boxes(const ConvPlan& plan, const Box& tile) {
  OverlapBoxes boxes{};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    Index first = axis.begin + tile.begin[a], end = first + tile.size[a];
    Index low = kMaxExtent, high = -kMaxExtent;
    if (plan.target == Target::kY) {
      const Index corner = tile.begin[a] * axis.stride - floor_mod(axis.offset, axis.stride);
      low = boxes.owned.begin[a] = greater(corner, 0);
      high = lesser(corner + tile.size[a] * axis.stride, axis.y_extent);
      boxes.owned.size[a] = high - low;
      first = greater(ceil_div(low + axis.offset - axis.reach() + 1, axis.stride), axis.begin);
      end = greater(lesser(ceil_div(high + axis.offset, axis.stride), axis.end), first);
    }
    if (first < end) {
      low = lesser(low, first * axis.stride - axis.offset);
      high = greater(high, (end - 1) * axis.stride - axis.offset + axis.reach());
    }
    boxes.x.begin[a] = first, boxes.x.size[a] = end - first;
    boxes.y.begin[a] = low, boxes.y.size[a] = high - low;
  }
  return boxes;
}

OverlapBoxes largest_boxes(const ConvPlan& plan, const Tiling& tiling) {
  OverlapBoxes boxes = overlap_boxes(plan, tiling.box(0));
  const Extents outer = tiling.size_with_halo();
  for (int a = 0; a < plan.rank; ++a) {
    if (plan.target != Target::kY || !tiling.is_cut(a)) continue;
    const ConvAxis& axis = plan.axes[a];
    boxes.x.size[a] = lesser(outer[a], axis.end - axis.begin);
    boxes.y.size[a] = (outer[a] - 1) * axis.stride + greater(axis.reach(), axis.stride);
    boxes.owned.size[a] = tiling.size()[a] * axis.stride;
  }
  return boxes;
}

Tiling shared_tiling(const ConvPlan& plan, const OverlapBlocking& blocking, Index blocks,
                     Index threads) {
  const double weights =
      kFarByteCycles * sum_size(plan.number) * blocking.in_block * blocking.columns();
  const auto cycles = [&](const Tiling& tiling) {
    return ceil_div(tiling.count() * blocks, threads) *
           (weights + tile_cycles(plan, blocking, largest_boxes(plan, tiling)));
  };
  Tiling best = blocking.tiling;
  for (Tiling tiling = best; tiling.step_to_balance(blocks, threads);) {
    if (cycles(tiling) < cycles(best)) best = tiling;
  }
  return best;
}

std::optional<OverlapBlocking> overlap_blocking(const ConvPlan& plan) {
  const bool to_y = plan.target == Target::kY;
  Extents extent{}, halo{}, unit{}, live{};
  double spread = 1, least_y = 1, all_positions = 1;
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    live[a] = axis.end - axis.begin;
    if (live[a] <= 0) return {};
    extent[a] =
        to_y ? ceil_div(axis.y_extent + floor_mod(axis.offset, axis.stride), axis.stride) : live[a];
    halo[a] = (axis.reach() - 1) / axis.stride;
    unit[a] = 1;
    spread *= axis.stride;
    least_y *= (2.0 * halo[a] + 1) * axis.stride;
    all_positions *= live[a];
  }
  if (least_y * 4 > kMaxTileBytes) return {};

  OverlapBlocking blocking{};
  blocking.taps = plan.total(&ConvAxis::kernel);
  blocking.taps_inner = has_taps_inner(plan);
  choose_blocks(plan, blocking, all_positions <= kFewPositions);

  const double size = sum_size(plan.number);
  const double row_bytes = size * (padded_row(blocking.in_block) + padded_row(blocking.columns()));
  const double y_bytes =
      size * (blocking.taps_inner ? blocking.out_block : padded_row(blocking.out_block));
  blocking.tiling = Tiling(plan.rank, extent, halo, unit);
  OverlapBoxes boxes;
  const auto bytes = [&] {
    boxes = largest_boxes(plan, blocking.tiling);
    return volume(plan.rank, boxes.x.size) * row_bytes + volume(plan.rank, boxes.y.size) * y_bytes;
  };
  const double budget = to_y ? kTileBytes : kTileBytes / 4;
  // Shrink the tile until it fits, but not so far that it is mostly halo.
  for (double positions = volume(plan.rank, blocking.tiling.size_with_halo()), held;
       (held = bytes()) > budget && positions > least_y / spread;) {
    positions = std::max(positions * std::min(budget / held, 0.9), least_y / spread);
    blocking.tiling.fit(positions);
  }
  const double in_blocks = ceil_div(plan.x_channels, blocking.in_block);
  const double out_blocks = ceil_div(plan.y_channels, blocking.out_block);
  const double weight_bytes =
      size * plan.groups * plan.x_channels * plan.y_channels * blocking.taps;
  if (plan.target == Target::kW) {
    const double narrowest = plan.groups * out_blocks * ceil_div(plan.x_channels, kLeastRows);
    blocking.splits = count_splits(plan.groups * in_blocks * out_blocks, narrowest,
                                   all_positions / kSplitPositions, weight_bytes, blocking.tiling);
  }
  blocking.bytes = bytes() + size * blocking.panel_rows * padded_row(blocking.panel_columns);
  if (volume(plan.rank, boxes.x.size) == 0 || blocking.bytes > kMaxTileBytes) return {};

  const double tiles = blocking.tiling.count();
  const double x_reads = plan.target == Target::kW ? out_blocks : 1;
  blocking.cycles = kSetupCycles + tiles * plan.groups * in_blocks *
                                       (out_blocks * tile_cycles(plan, blocking, boxes) +
                                        x_reads * staging_cycles(x_view(plan), false, boxes.x.size,
                                                                 blocking.in_block));
  const double passes = plan.target == Target::kW ? blocking.splits : tiles;
  const bool transposes = !blocking.taps_inner && plan.w_y_stride > 1;
  if (!blocking.in_place)
    blocking.cycles +=
        passes * weight_bytes *
        (!blocking.taps_inner && blocking.out_block < 4 ? machine::polyphase::kScalarPackCycles
         : transposes                                   ? kTransposeByteCycles
                                                        : kCopyByteCycles);
  if (weight_bytes > 2 * kPanelBytes) blocking.cycles += passes * weight_bytes * kFarByteCycles;
  if (plan.target == Target::kW) {
    blocking.cycles += machine::bias::kElementCycles * plan.groups * plan.y_channels *
                       plan.total(&ConvAxis::y_extent);
    blocking.cycles =
        with_few_tasks(blocking.cycles, plan.groups * in_blocks * out_blocks * blocking.splits);
  }
  return blocking;
}

}  // namespace tpe::cpu
