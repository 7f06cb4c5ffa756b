// How the implicit GEMM cuts a call into blocks and steps. implicit_gemm.cu has the method.
#pragma once

#include "cuda/conv/gather.h"
#include "cuda/runtime/context.h"

namespace tpe::cuda {

// A pack is 16 bytes of neighbouring source channels, and a chunk is two, which one product sums.
// Between its loads and its stores a thread holds its packs in 8 registers each, beside 64 sums.
constexpr int kPacksPerThread = 3;
constexpr int kMaxSlices = 12;
constexpr int kWarpColumns = 32;
// A row of results is this many floats longer than it needs, which spreads a warp over the banks.
constexpr int kResultSkew = 8;

// The sums of one channel that have the same phases on all axes but the last.
struct alignas(16) Line {
  int offset;          // In the target, from phase 0 of the group's first channel.
  uint16_t phases[2];  // On the first two spatial axes.
  float factor, addend;
};

struct GemmTiling {
  Gather gather;
  BoxAxis box[kGatherAxes];
  // A box serves `taps` of each axis, and `passes` boxes serve them all.
  Divider<int> taps[kGatherAxes], passes[kGatherAxes];
  Divider<int> row_blocks, groups, slots, rows, slices, steps;
  int columns, positions;       // The tile's positions are the first of the block's columns.
  int lines, block_lines;       // Of a group, and of a block.
  int chunks, pass_steps;       // A step takes this many chunks, and a pass this many steps.
  int packs, weight_packs;      // Of a step's box, and of its weights.
  int slice_slots[kMaxSlices];  // Where each slice's first position is in the box.
  int lines_at, offsets_at, shared_bytes;  // In shared memory.
  Index blocks, packed_packs;
  bool has_whole_rows;  // Whether stores of `kStoreWidth` elements are aligned and never cut.

  // A thread's, with a product as the eight for which it holds a tensor core.
  double instructions() const {
    const double sums = rows.value * columns / kThreads;
    return steps.value * (2 * sums * slices.value + 35.0 * packs / kThreads + 50) + 6 * sums + 200;
  }
};

// Empty where the kernel cannot take the plan.
std::optional<GemmTiling> tile_gemm(const ConvPlan& plan, int rows, int columns);

}  // namespace tpe::cuda
