// How the depthwise kernels cut a call into tiles. depthwise.cu has the method.
#pragma once

#include "cuda/conv/gather.h"
#include "cuda/runtime/context.h"

namespace tpe::cuda {

// A thread makes `kRun` neighbouring sums, and a segment is up to `kSegmentTaps` taps that are
// neighbours in a staged line. Together they read three aligned packs of four floats.
constexpr int kRun = 8, kSegmentTaps = 4;

struct Segment {
  int slot, taps;  // The slot is the first tap's, for the first sum of a tile.
};

// A row of a tile's sums.
struct alignas(16) Row {
  int offset;  // In the target, or towards w in x. It is negative where there is no such row.
  uint16_t slot, weights;  // Where its box and its weights start.
  float factor, addend;
};

// Axis 0 of the box runs over planes: every channel of every sample, or towards w the samples of
// one channel.
struct DepthwiseTiling {
  Gather gather;
  BoxAxis box[kGatherAxes];
  Reader x[kGatherAxes];  // Towards w only.
  Divider<int> channels, runs, taps[kGatherAxes], line_segments, lines;
  // The columns of the three staged matrices, and of the target's tile.
  Divider<int> box_columns, plane_weights, segments, columns, store_columns;
  int planes, box_rows, rows, tiles;
  // Places in shared memory, which starts with the box.
  int sums_at, weights_at, rows_at, segments_at, offsets_at, shared_bytes;
  bool has_whole_rows;  // Whether stores of `kStoreWidth` elements are aligned and never cut.

  // A thread's, for one tile.
  double instructions() const {
    return 150 + (15.0 * box_rows * box_columns.value +
                  (10 + 5.0 * segments.value) * rows * columns.value) /
                     kThreads;
  }
};

// Empty where the kernels cannot take the plan.
std::optional<DepthwiseTiling> tile_depthwise(const ConvPlan& plan);

}  // namespace tpe::cuda
