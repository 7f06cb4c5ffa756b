// The innermost loops. simd/ defines them once and compiles them for each instruction set; all
// the code that drives them is compiled once. Offsets and steps count elements unless stated.
#pragma once

#include <algorithm>

#include "cpu/simd/activation.h"
#include "cpu/simd/toom_cook.h"
#include "plan/number.h"

namespace tpe::cpu {

constexpr Index kCacheLine = 64;

// One level of a strided loop nest.
struct Loop {
  Index count, to, from;  // The steps in the destination and in the source.
};

// Copies outer.count * inner.count pieces. Steps count bytes.
using CopyPieces = void(char* to, const char* from, Index bytes, Loop inner, Loop outer);

// An element near a row's end, and one that it is made from, as offsets from the rows' starts.
struct Edge {
  Index to, from;
};

// Rows that are one piece of at least 16 bytes, and a few edges of 1, 2, 4 or 8. Written in one
// pass, the edges cost nothing while the row waits for memory. Offsets count bytes.
struct EdgedRow {
  Edge middle;
  Index bytes, edge_bytes;
  const Edge* edges;
  Index count;
  const void* fill;  // If not null, the edges' value.
};
using CopyRows = void(char* to, const char* from, const EdgedRow& row, Loop inner, Loop outer);

// One of the boxes that `sum_boxes` adds up.
struct Addend {
  Index offset, inner, outer;
};

struct BoxSum {
  void* to;
  const void* from;
  const Addend* terms;
  Index count;
  Loop inner, outer;  // `from` is unused: each term has its own steps.
  // A long sum comes in parts, with its running total in `carry` as [outer][inner] of Sum<S>.
  void* carry;
  bool first, last;
  // Only for whole sums along a contiguous inner loop: each edge adds its `from` of every term to
  // its `to`. They are sorted by `to`, and include the image that the inner loop reads.
  const Edge* edges;
  Index edge_count;
};

// One vector's worth of a padded plane, and for each 32-bit word of a sum the word that it takes
// from there, or -1.
struct Window {
  int32_t words[kCacheLine / 4];
  Index offset;
};

// Vector v of each plain plane is the sum of the windows [starts[v], starts[v + 1]).
struct PlaneSum {
  void* to;
  const void* from;
  Loop planes;  // `to` is also a plane's size.
  const Window* windows;
  const Index* starts;
};

// A stretch of a product's summed index.
struct KRange {
  Index a, b, length;
};

// Memory to fetch while multiplying, a little with each step of the sum.
struct Prefetch {
  Prefetch() = default;
  Prefetch(const void* start, Index bytes, double steps)
      : next(reinterpret_cast<Index>(start)), end(next + bytes), step(bytes / steps + 1) {}

  Index next = 0, end = 0, step = 0;  // Addresses, and bytes.
};

// C[m, n] = bias + the sum, over the ranges and k < length, of A * B, where
//
//             A                                            B
//   gemm      a[rows[m] + range.a + k]                   b[range.b + k * b_step + n]
//             a[m + range.a + k * a_step] without rows
//   lanes     a[rows[m] + range.a + k * a_step + n]      the same
//   dots      a[rows[m] + range.a + k]                   b[n * b_step + range.b + k]
//             a[m * a_step + range.a + k] without rows
//
// `gemm` and `lanes` round n up to whole vectors, in B and in C. `dots` always adds to C.
template <class T>
struct Gemm {
  Index m, n;
  const T* a;
  const Index* rows;
  Index a_step;
  const T* b;
  Index b_step;
  const KRange* ranges;
  Index count;
  T* c;
  Index c_step;
  bool add = false;  // Add to C, once the sum is complete.
  const T* column_bias = nullptr;
  const T* row_bias = nullptr;
  Prefetch* ahead = nullptr;  // Only with `rows`.
  bool single_steps = false;  // Every range has length 1.
  // Only with `rows`: where each row of C starts, in place of `c_step`. It then has just n values.
  const Index* c_rows = nullptr;
  const Epilogue* epilogue = nullptr;  // Only with `c_rows`: the `early` of a `SplitEpilogue`.
};

// `count` tiles of `width` channels, rounded up to whole vectors, on one or two axes. A tile's
// corner lies at `corners[i]` in the spatial buffer. Its points lie `point_step` apart in the other
// one.
template <class T>
struct WinogradTiles {
  int axes;
  Index count, width;
  T* spatial;
  const Index* corners;
  Index outer_step, inner_step;
  T* points;
  Index tile_step, point_step;
  const T* bias;  // Only for kAt, which needs one.
};

// `length` columns of a row of products, and the outputs that they belong to.
struct ColumnRun {
  Index column, tile, length;
};

template <class T>
struct Col2Im {
  T* columns;
  Index column_step;
  T* tile;
  const Index* origins;  // Of each row's outputs in the tile.
  Index rows;
  const ColumnRun* runs;
  Index count;
};

// A magnitude's bits, which order as it does.
template <class T>
using Level = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

// peaks[i] is the largest magnitude of tile[rows[r] + i] * scales[r], in whole vectors.
template <class T>
struct ColumnPeaks {
  const T* tile;
  const Index* rows;
  Index count, length;
  T* peaks;
  bool merges = false;  // With what `peaks` holds.
  const T* scales = nullptr;
};

template <class T>
struct MathKernels {
  void (*gemm)(const Gemm<T>&);
  void (*lanes)(const Gemm<T>&);
  void (*dots)(const Gemm<T>&);
  void (*winograd)(int scheme, Transform, const WinogradTiles<T>&);
  void (*col2im)(const Col2Im<T>&);  // tile += columns
  void (*im2col)(const Col2Im<T>&);  // columns = tile
  // Raises each row's peak to its largest magnitude, in whole vectors, and returns the largest.
  T (*row_peaks)(const T* tile, Index step, Index rows, Index width, T* peaks);
  void (*column_peaks)(const ColumnPeaks<T>&);
  // The next index whose value is smaller in magnitude than its limit, or `end`.
  Index (*find_below)(const T* values, const T* limits, Index from, Index end);
};

// `count` evenly spaced positions of a tensor.
struct Run {
  Index tensor, count;
};

// Moves positions between a tensor and a tile that holds each position's channels side by side.
struct PixelCopy {
  const Run* runs;
  Index count;
  const Index* places;  // In the tile, for every position of every run.
  Index position_stride, channel_stride, channels;
  double slope = 1;  // Of a leaky ReLU on what is read.
};

// A stretch of a tensor's last axis: `head` elements from `phase` on, then `steps` times every
// phase, then the first `tail` phases. Phase r of the q-th of these lies in the tile at
// tile + q + phases[table + r].
struct Line {
  Index tensor, tile, table, phase, head, steps, tail;
};

// Moves positions between a tensor and a tile that holds a plane for each channel and phase.
struct PlanarCopy {
  const Line* lines;
  Index count;
  const Index* phases;
  Index stride, plane;
  Index position_stride, channel_stride, channels;
  double slope = 1;  // Of a leaky ReLU on what is read.
};

// tensor = epilogue(source), on runs of positions of some channels.
struct Finishing {
  void* tensor;
  Epilogue epilogue;
  const Run* runs;
  Index count, position_stride, channel_stride, channels;
  const void* source = tensor;  // With the same strides.
};

struct Tap {
  Index tile, weight;
};

// Computes lines, which have no head, of `groups` * `channels` channels. Phase p sums the taps
// [starts[2 * p + 1], starts[2 * p + 2]). Before those of a line's first phase, from starts[2 * p],
// come the sources that all its phases read, each as one tap for every phase.
struct DepthwiseLines {
  static constexpr int kFraction = 8;

  void* tensor;
  const void *tile, *weights, *bias;
  const Line* lines;
  Index count, stride;
  const Tap* taps;
  const Index* starts;
  Index groups, channels, channel_stride, tile_group_step, weight_group_step, weight_step;
  // The source that is read next, and the bytes of it to fetch for each result, in fixed point.
  const void* upcoming;
  Index upcoming_bytes;
};

// Taps of the last axis in neighbouring slots, which read neighbouring columns: tap k of position p
// reads columns[column + p + k].
struct TapRun {
  static constexpr int most_taps(Index vector_bytes) { return vector_bytes > 16 ? 7 : 3; }
  Index taps, slot, column;
};

// A few evenly spaced positions of a layer whose channels lie side by side in both tensors, in
// groups that a vector holds whole. The layer has at least a vector of channels. Their `own` values
// are the results, or towards the weights those that the source is multiplied by.
struct PixelStrip {
  // A run's weights and one column take the other registers.
  static constexpr int length(Index registers) { return registers == 32 ? 14 : 8; }

  static constexpr Index kHole = -1, kEnd = -2;

  void* own;
  const void *source, *bias;
  void* weights;  // As [vector][slot][lane]. Towards the weights, they are added to.
  Index count, own_step, channels, group;
  // A slot is (line of taps, member of the group, tap of the line). A line's `tile` is in `source`.
  Index slots, line_taps;
  const Tap *lines, *lines_end;
  const TapRun *runs, *runs_end;
  const Index* columns;  // In `source`, or a hole, or the end if only holes follow.
  Epilogue epilogue;     // The `early` of a `SplitEpilogue`, without a residual.
};

// to[i] is the sum of weights[t] * from[offsets[t] + i] over the taps. `from` is read in whole
// vectors, and `to` is written for `count` values only.
struct FilterLine {
  float* to;
  const float *from, *weights;
  const Index* offsets;
  Index taps, count;
};

// Kernels between tensors of some type S and tiles of Sum<S>. A write returns whether every value
// was finite.
struct DtypeKernels {
  void (*read_pixels)(const PixelCopy&, const void* tensor, void* tile);
  bool (*write_pixels)(const PixelCopy&, void* tensor, const void* tile);
  void (*read_planar)(const PlanarCopy&, const void* tensor, void* tile);
  bool (*write_planar)(const PlanarCopy&, void* tensor, const void* tile);
  bool (*all_finite)(const void* tensor, Index count);
  void (*finish)(const Finishing&);
  bool (*depthwise_lines)(const DepthwiseLines&);
  void (*strip_to_results)(const PixelStrip&);
  void (*strip_to_weights)(const PixelStrip&);
  void (*sum_boxes)(const BoxSum&);
  void (*sum_planes)(const PlaneSum&);
};

struct Kernels {
  Index vector_bytes, registers;
  CopyPieces* copy_pieces;
  CopyPieces* fill_pieces;  // `from` is a Fill.
  CopyRows* copy_rows;
  MathKernels<float> float32;
  MathKernels<double> float64;
  DtypeKernels dtype_kernels[4];  // By Number.
  void (*filter)(const FilterLine&);
  // The same, and each sum y becomes y + inv_beta * sin(alpha * y)^2.
  void (*filter_and_snake)(const FilterLine&, float alpha, float inv_beta);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace tpe::cpu
