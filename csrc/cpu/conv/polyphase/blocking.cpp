#include "cpu/conv/polyphase/blocking.h"

#include "cpu/conv/cost.h"
#include "cpu/conv/splits.h"

namespace tpe::cpu {
namespace {

using namespace machine::polyphase;
using machine::kFarByteCycles;
using machine::gemm::kAdjacentRows;
using machine::gemm::kIndirectRows;

void choose_channel_blocks(const ConvPlan& plan, PhaseBlocks& blocks) {
  const Index in = plan.x_channels, out = plan.y_channels;
  const Index taps = blocks.phases->taps.size(), phases = blocks.phases->phases.size();
  const Index members = blocks.phases->largest_family;
  const Index room = kWeightBlockBytes / sum_size(plan.number) / taps;
  if (blocks.across_groups()) {
    blocks.in_block = blocks.out_block =
        round_up(block_size(plan.groups, kResultChannels, kRowUnit), kRowUnit);
  } else if (blocks.planar()) {
    // A long dilation makes the halo large, and then only a few planes fit.
    const double plane_bytes = sum_size(plan.number) * blocks.phases->least_positions();
    const Index planes = std::min(4 * kTileBytes / plane_bytes, kMostPlanes);
    blocks.out_block = block_size(out, planes / phases, 1);
    blocks.in_block = block_size(in, planes, 1);
    Index& source = plan.target == Target::kX ? blocks.out_block : blocks.in_block;
    const Index each = blocks.phases->pieces.size() * (plan.target == Target::kX ? phases : 1);
    source =
        block_size(plan.target == Target::kX ? out : in, lesser(source, kPiecePlanes / each), 1);
  } else if (plan.target == Target::kX) {
    blocks.in_block = block_size(in, kResultChannels, kRowUnit);
    blocks.out_block =
        block_size(out, lesser(room / blocks.in_block, kDepthChannels / phases), kRowUnit);
  } else {
    blocks.out_block = block_size(
        out, (plan.target == Target::kW ? kGradientChannels : kResultChannels) / members, kRowUnit);
    const Index most = plan.target == Target::kW
                           ? greater(2 * room / blocks.out_block, kLeastGradientRows)
                           : lesser(2 * room / blocks.out_block, kDepthChannels);
    blocks.in_block = block_size(in, most, kRowUnit);
  }
}

// The cycles that one tile takes to multiply by one block of weights.
double multiply_cycles(const ConvPlan& plan, const PhaseBlocking& blocking) {
  const PhaseBlocks& blocks = blocking.blocks;
  const Phases& phases = *blocks.phases;
  const Extents &size = blocking.tiling.size(), outer = blocking.tiling.size_with_halo();
  const double positions = volume(plan.rank, size), lines = positions / size[plan.rank - 1];
  const Index in = blocks.in_block, shifts = phases.shifts.size();
  const Number number = plan.number;

  if (blocks.across_groups()) {
    const double vectors = positions * ceil_div(in, lanes_of(number));
    return vectors * (phases.taps.size() + kPhaseCycles * phases.phases.size()) +
           kShiftCycles * shifts;
  }

  // A planar product runs over the halo's columns too.
  const Index flat = flat_length(plan.rank, size, pitches(plan.rank, outer, 1));
  const bool in_l1 = (plan.target == Target::kX ? blocks.y_slots : in) <= kNearPlanes;
  const auto product = [&](Index columns, double depth, double ranges) {
    // With many rows, a planar product's weights no longer stay in the first-level cache.
    return blocks.planar() ? (columns >= kManyRows ? kManyRowsPenalty : 1) *
                                 gemm_cycles(number, columns, flat, depth, ranges, kAdjacentRows,
                                             in_l1 ? kNearLoadCycles : kFarLoadCycles)
                           : gemm_cycles(number, positions, columns, depth, ranges, kIndirectRows);
  };
  if (plan.target == Target::kX) {
    return product(in, static_cast<double>(phases.taps.size()) * blocks.out_block, shifts);
  }
  double cycles = 0;
  for (size_t f = 0; f < phases.families.size(); ++f) {
    const double count = phases.families[f].shifts;
    const Index width = blocks.width(f);
    cycles += plan.target == Target::kY ? product(width, count * in, count)
              : blocks.planar()         ? dots_cycles(number, count * in, width, flat, 1)
              : blocks.transposed
                  ? count * gemm_cycles(number, width, in, positions, lines, kAdjacentRows)
                  : count * gemm_cycles(number, in, width, positions, lines, kAdjacentRows);
  }
  return cycles;
}

// The share of a tile's pieces that do not lie wholly on padding, in the mean.
double live_share(const Phases& phases, const TensorView& source, bool from_y,
                  const Extents& extent, const Extents& size) {
  if (phases.pieces.size() == 1) return 1;
  double total = 0;
  for (const Extents& piece : phases.pieces) {
    double share = 1;
    for (int a = 0; a < phases.rank; ++a) {
      const TensorView::Axis& axis = source.axes[a];
      const Index by = from_y ? piece[a] : -piece[a];
      const Index live = lesser(extent[a], ceil_div(axis.end + axis.anchor, axis.phases) - by) -
                         greater(0, floor_div(axis.begin + axis.anchor, axis.phases) - by);
      if (by != 0) share *= std::clamp((live + size[a] - 1.0) / extent[a], 0.0, 1.0);
    }
    total += share;
  }
  return total / phases.pieces.size();
}

void count_blocks(const ConvPlan& plan, PhaseBlocks& blocks) {
  const Phases& phases = *blocks.phases;
  blocks.groups = blocks.across_groups() ? ceil_div(plan.groups, blocks.in_block) : plan.groups;
  blocks.in_blocks = ceil_div(plan.x_channels, blocks.in_block);
  blocks.out_blocks = ceil_div(plan.y_channels, blocks.out_block);
  blocks.y_slots = 0;
  blocks.family_slot.clear();
  for (size_t f = 0; f < phases.families.size(); ++f) {
    blocks.family_slot.push_back(blocks.y_slots);
    blocks.y_slots += round_up(blocks.width(f), blocks.planar() ? 1 : kRowUnit);
  }
}

}  // namespace

std::optional<PhaseBlocks> phase_blocks(const ConvPlan& plan, const Phases& phases, Lanes lanes) {
  PhaseBlocks blocks{lanes, &phases};
  if (blocks.across_groups() && !plan.depthwise()) return {};
  choose_channel_blocks(plan, blocks);
  count_blocks(plan, blocks);
  // A weight gradient's vectors can hold either side's channels. The wider side fills them better.
  const Index narrow = plan.y_channels * phases.phases.size() / phases.families.size();
  blocks.transposed =
      plan.target == Target::kX || (plan.target == Target::kW && lanes == Lanes::kChannels &&
                                    narrow <= kNarrowChannels && blocks.in_block > narrow);
  return blocks;
}

bool narrow_blocks(const ConvPlan& plan, PhaseBlocks& blocks) {
  if (!halve_wider(blocks.in_block, blocks.out_block, blocks.planar() ? 1 : kRowUnit)) return false;
  if (blocks.across_groups())
    blocks.in_block = blocks.out_block = lesser(blocks.in_block, blocks.out_block);
  count_blocks(plan, blocks);
  return true;
}

namespace {

ChannelRange channels(const ConvPlan& plan, const PhaseBlocks& blocks, Index total, Index size,
                      Index group, Index block) {
  if (blocks.across_groups()) return {group * size, lesser(size, plan.groups - group * size)};
  return {group * total + block * size, lesser(size, total - block * size)};
}

}  // namespace

ChannelRange x_channels(const ConvPlan& plan, const PhaseBlocks& blocks, Index group, Index block) {
  return channels(plan, blocks, plan.x_channels, blocks.in_block, group, block);
}

ChannelRange y_channels(const ConvPlan& plan, const PhaseBlocks& blocks, Index group, Index block) {
  return channels(plan, blocks, plan.y_channels, blocks.out_block, group, block);
}

std::optional<PhaseBlocking> phase_blocking(const ConvPlan& plan, PhaseBlocks chosen,
                                            bool prepacked) {
  PhaseBlocking blocking{std::move(chosen)};
  const PhaseBlocks& blocks = blocking.blocks;
  const Phases& phases = *blocks.phases;
  const bool from_y = plan.target == Target::kX;
  const double size = sum_size(plan.number);
  const Index sources = from_y ? blocks.out_blocks : blocks.in_blocks;
  const Index results = from_y ? blocks.in_blocks : blocks.out_blocks;

  // Bytes for each position.
  const double x_bytes = size * (blocks.planar() ? blocks.in_block : padded_row(blocks.in_block));
  const double y_bytes = size * (blocks.planar() ? blocks.y_slots : padded_row(blocks.y_slots));
  const double pieces = phases.pieces.size();
  const double source_bytes = pieces * (from_y ? y_bytes : x_bytes),
               result_bytes = from_y ? x_bytes : y_bytes;
  const double position_bytes = source_bytes + result_bytes;
  const double weights = static_cast<double>(phases.taps.size()) * blocks.out_block *
                         (blocks.across_groups() ? 1 : blocks.in_block);
  blocking.weight_bytes = weights * size * blocks.count();

  // Weights that stream from far away need many positions to share them.
  const bool streams = blocking.weight_bytes / blocks.groups > 2 * kWeightBlockBytes;
  const double channel_bytes = static_cast<double>(size_of(plan.number)) * plan.groups;
  const double moved = channel_bytes * (plan.x_channels * plan.total(&ConvAxis::x_size) +
                                        plan.y_channels * plan.total(&ConvAxis::y_extent));
  const bool light = blocks.across_groups() || weights < kLightWeights;
  Extents unit;
  unit.fill(1);
  blocking.tiling = phases.tiling(plan, unit);
  const Extents extent = blocking.tiling.size();
  const double budget = blocks.planar() && light ? kLightTileBytes
                        : streams && plan.target != Target::kW
                            ? kTileBytes * kStreamingTiles
                            : kTileBytes * (blocks.planar() ? kPlanarTiles : 1);
  blocking.tiling.fit(std::clamp(phases.least_positions(), budget / position_bytes,
                                 kHaloTiles * budget / position_bytes));
  if (plan.target == Target::kW) {
    const Index least = blocks.planar() ? 1 : kRowUnit;
    const double narrowest = blocks.across_groups()
                                 ? ceil_div(plan.groups, least)
                                 : 1.0 * plan.groups * ceil_div(plan.x_channels, least) *
                                       ceil_div(plan.y_channels, least);
    blocking.splits =
        count_splits(blocks.count(), narrowest, volume(plan.rank, extent) / kSplitPositions,
                     blocking.weight_bytes, blocking.tiling);
  }

  const Extents inner = blocking.tiling.size(), outer = blocking.tiling.size_with_halo();
  const double positions = volume(plan.rank, blocks.planar() ? outer : inner);
  if (sources > 1 && plan.target != Target::kW) {
    blocking.held = std::clamp<Index>(kHeldBytes / (positions * result_bytes), 1, results);
  }
  blocking.bytes = volume(plan.rank, outer) * source_bytes +
                   positions * result_bytes * blocking.held + weights * size;
  if (blocking.bytes > machine::kMaxTileBytes) return {};

  const TensorView x = x_view(plan), y = y_view(plan, phases.anchor);
  const double x_cycles =
      staging_cycles(x, blocks.planar(), from_y ? inner : outer, blocks.in_block);
  const double y_cycles =
      staging_cycles(y, blocks.planar(), from_y ? outer : inner, blocks.out_block);
  const bool skips = plan.target != Target::kW || !blocks.planar();
  const double live = skips ? live_share(phases, from_y ? y : x, from_y, extent, inner) : 1;
  const double source_cycles =
      live * pieces * (from_y ? y_cycles : x_cycles) + (pieces - 1) * kPieceCycles;
  const double reads = plan.target == Target::kW ? results
                       : sources > 1             ? ceil_div(results, blocking.held)
                                                 : 1;
  const double far_source = (reads - 1 + (pieces > 1) * kPieceWait) * live * positions *
                            source_bytes * kFarByteCycles / 2;
  const double result_cycles = (from_y ? x_cycles : y_cycles) + kStoreCycles;
  const double tile_cycles = sources * (reads * source_cycles + far_source +
                                        results * live * multiply_cycles(plan, blocking)) +
                             results * result_cycles * (plan.target == Target::kW ? sources : 1);

  const double tiles = blocking.tiling.count();
  blocking.cycles = kSetupCycles + tiles * blocks.groups * tile_cycles;
  if (light) blocking.cycles += moved * kFarByteCycles / 2;
  if (!prepacked) {
    // Packing transposes, or moves single elements where a block has few channels side by side.
    const Index side =
        blocks.transposed || blocks.across_groups() ? blocks.in_block : blocks.out_block;
    // Five to fifteen taps only part fill the blocks that it transposes.
    const Index taps = phases.taps.size();
    const double packing = side < 4 ? kScalarPackCycles
                           : blocks.transposed || taps <= 4
                               ? kPackCycles
                               : std::max(kPackCycles, kPartPackCycles / taps);
    blocking.cycles +=
        blocking.weight_bytes * (packing * blocking.splits + streams * kFarByteCycles) +
        kPackRowCycles * weights / side;
  }
  if (streams && plan.target != Target::kW) {
    const bool shared = tiles > 1 && !prepacked;
    blocking.cycles += blocking.weight_bytes * kFarByteCycles *
                       (tiles * kStreamWait + shared + kColdWait * prepacked);
  }
  if (plan.target == Target::kW) {
    blocking.cycles = with_few_tasks(blocking.cycles, blocking.splits * blocks.count());
  }
  return blocking;
}

PhaseTiles::PhaseTiles(const ConvPlan& plan, const PhaseBlocking& blocking, const Tiling& tiling)
    : phases(*blocking.blocks.phases),
      rank(plan.rank),
      from_y(plan.target == Target::kX),
      x(x_view(plan)),
      y(y_view(plan, phases.anchor)) {
  const PhaseBlocks& blocks = blocking.blocks;
  phase_slots.reserve(phases.phases.size());
  for (const Phases::Member& phase : phases.phases) {
    phase_slots.push_back(blocks.family_slot[phase.of] + phase.index * blocks.out_block);
  }
  // Planar tiles share their pitches, so that one flat index runs through both.
  const Extents outer = tiling.size_with_halo(), inner = blocks.planar() ? outer : tiling.size();
  x_tile = tile_layout(blocks.planar(), rank, from_y ? inner : outer, blocks.in_block);
  y_tile = tile_layout(blocks.planar(), rank, from_y ? outer : inner, blocks.y_slots, phase_slots);
}

}  // namespace tpe::cpu
