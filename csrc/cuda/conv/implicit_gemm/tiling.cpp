#include "cuda/conv/implicit_gemm/tiling.h"

#include <array>
#include <limits>

namespace tpe::cuda {
namespace {

constexpr Index kPackBytes = 16, kMaxPacks = kPacksPerThread * kThreads;
// Two steps of these and of a full box, and each thread's offsets, fill `kMostSharedBytes`.
constexpr Index kMaxWeightBytes = 36 * 1024;

using Extents = std::array<Index, kGatherAxes>;

struct Shape {
  Extents tile, taps;
  Index chunks;
  double cost = std::numeric_limits<double>::infinity();
};

// The least size that cuts `count` into no more parts than `most` does.
Index evened(Index count, Index most) { return ceil_div(count, ceil_div(count, most)); }

// Rows of `width` positions, and then as much of each outer axis as the columns hold.
Extents tile_of(const Gather& gather, Index width, Index columns) {
  Extents tile;
  tile[kLastAxis] = width;
  for (Index a = kLastAxis - 1, room = columns / width; a >= 0; room /= tile[a--]) {
    tile[a] = evened(gather.axes[a].count, room);
  }
  return tile;
}

// The cost counts one thread's instructions, over all blocks of columns.
Shape priced(const Gather& gather, const Extents& tile, const Extents& taps, Index all_chunks,
             Index rows) {
  const Index max_slices = lesser(kMaxSlices, kMaxWeightBytes / (2 * kPackBytes * rows));
  double tiles = 1, passes = 1;
  Index slots = 1, slices = 1;
  for (int a = 0; a < kGatherAxes; ++a) {
    tiles *= ceil_div(gather.axes[a].count, tile[a]);
    passes *= ceil_div(gather.axes[a].taps, taps[a]);
    slots *= box_shape(gather.axes[a], tile[a], taps[a]).slots();
    slices *= taps[a];
  }
  const Index most_chunks = lesser(max_slices / slices, kMaxPacks / (2 * slots));
  if (most_chunks == 0) return {};
  const Index chunks = evened(all_chunks, most_chunks);
  const double packs = 2.0 * chunks * slots / kThreads;
  // Rows shorter than a sector of 32 bytes waste the rest of it.
  const double waste = 1 + 2.0 / tile[kLastAxis];
  const double step = 30 * chunks * slices + 35 * packs * waste + 50;
  const double pass = ceil_div(all_chunks, chunks) * step + 80 * packs;
  return {tile, taps, chunks, tiles * (passes * pass + 400 * waste)};
}

Shape cheapest(const Gather& gather, Index all_chunks, Index rows, Index columns) {
  const Index count = gather.axes[kLastAxis].count;
  Shape best;
  for (Index most = columns; most >= 8; most /= 2) {
    if (most / 2 >= count && most > 8) continue;
    const Index even = evened(count, most);
    const Extents tile = tile_of(gather, count % 4 == 0 ? round_up(even, 4) : even, columns);
    // A box serves as many taps as fit, from the last axis outwards.
    for (Index allowed : {12, 9, 6, 4, 3, 2, 1}) {
      Extents taps;
      for (Index a = kLastAxis; a >= 0; allowed /= taps[a--]) {
        taps[a] = evened(gather.axes[a].taps, allowed);
      }
      const Shape shape = priced(gather, tile, taps, all_chunks, rows);
      if (shape.cost < best.cost) best = shape;
    }
  }
  return best;
}

// A step's slices run over its chunks, and in each over its taps.
void place_slices(GemmTiling& tiling) {
  for (int slice = 0; slice < tiling.slices.value; ++slice) {
    int rest = slice, slot = 0, pitch = 1;
    for (int a = kLastAxis; a >= 0; pitch *= tiling.box[a--].slots.value) {
      slot += tiling.box[a].slot_of(tiling.gather.axes[a], tiling.taps[a].pop(rest)) * pitch;
    }
    tiling.slice_slots[slice] = slot + rest * 2 * pitch;
  }
}

}  // namespace

std::optional<GemmTiling> tile_gemm(const ConvPlan& plan, int rows, int columns) {
  const int sums = rows * columns / kThreads;  // Of a thread.
  check((sums == 32 || sums == 64) && kThreads % columns == 0 && columns >= kWarpColumns &&
            rows <= kThreads && rows * columns == sums * kThreads,
        "the implicit GEMM has no block of ", rows, " by ", columns);
  if (plan.target == Target::kW || plan.number == Number::kFloat64) return {};
  const std::optional<Volume> volume = as_volume(plan);
  const std::optional<Gather> found = volume ? as_gather(*volume) : std::nullopt;
  if (!found) return {};
  const Gather& gather = *found;
  const GatherAxis& last = gather.axes[kLastAxis];
  const Index lines =
      Index{gather.targets} * gather.axes[1].phases.value * gather.axes[2].phases.value;
  const Index all_chunks = ceil_div(gather.sources * size_of(plan.number), 2 * kPackBytes);
  if (last.phases.value > rows || lines * rows >= kMaxCount32) return {};

  // One tap and one chunk always fit, so there is such a shape.
  const Shape shape = cheapest(gather, all_chunks, rows, columns);
  GemmTiling tiling{gather};
  Index tiles = 1, passes = 1, slots = 1, slices = shape.chunks;
  tiling.positions = 1;
  tiling.has_whole_rows = last.phases.value == 1 && last.target_stride == 1 && last.size % 4 == 0 &&
                          shape.tile[kLastAxis] % 4 == 0 && gather.target_channel_stride % 4 == 0;
  for (int a = 0; a < kGatherAxes; ++a) {
    const GatherAxis& axis = gather.axes[a];
    tiling.box[a] = box_axis(axis, shape.tile[a], box_shape(axis, shape.tile[a], shape.taps[a]));
    tiling.taps[a] = shape.taps[a];
    tiling.passes[a] = ceil_div(axis.taps, shape.taps[a]);
    tiles *= tiling.box[a].tiles.value;
    passes *= tiling.passes[a].value;
    slots *= tiling.box[a].slots.value;
    slices *= shape.taps[a];
    tiling.positions *= shape.tile[a];
    tiling.has_whole_rows &= a == kLastAxis || axis.size == 1 || axis.target_stride % 4 == 0;
  }
  tiling.rows = rows;
  tiling.columns = columns;
  tiling.lines = lines;
  tiling.block_lines = rows / last.phases.value;
  tiling.row_blocks = ceil_div(lines, tiling.block_lines);
  tiling.groups = gather.groups;
  tiling.slots = slots;
  tiling.slices = slices;
  tiling.chunks = shape.chunks;
  tiling.pass_steps = ceil_div(all_chunks, shape.chunks);
  tiling.packs = 2 * shape.chunks * slots;
  tiling.weight_packs = 2 * slices * rows;
  const double row_blocks = 1.0 * gather.groups * tiling.row_blocks.value;
  const double steps = 1.0 * passes * tiling.pass_steps;
  const double packed_packs = row_blocks * steps * tiling.weight_packs;
  if (packed_packs >= kMaxCount32 || row_blocks * tiles >= kMaxCount32) return {};
  tiling.steps = static_cast<Index>(steps);
  tiling.packed_packs = packed_packs;
  tiling.blocks = row_blocks * tiles;
  place_slices(tiling);

  // The results and their lines take the place of the steps and the offsets.
  tiling.offsets_at = 2 * (tiling.weight_packs + tiling.packs) * kPackBytes;
  tiling.lines_at = rows * (columns + kResultSkew) * sizeof(float);
  tiling.shared_bytes =
      greater(tiling.offsets_at + kMaxPacks * sizeof(int), tiling.lines_at + rows * sizeof(Line));
  return tiling;
}

}  // namespace tpe::cuda
