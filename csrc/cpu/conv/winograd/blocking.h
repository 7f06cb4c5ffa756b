// How Winograd cuts a convolution into blocks of channels and boxes of tiles, and what that costs.
#pragma once

#include "cpu/conv/winograd/shape.h"

namespace tpe::cpu::winograd {

// When the weight is transformed.
enum class Weights {
  kPacked,    // Long ago, by `pack`.
  kShared,    // Once for the call, into scratch that all threads read.
  kOnTheFly,  // For each box again, a block at a time, so that it never leaves the cache.
};

struct Blocking {
  Shape shape;
  Tiling tiling;  // In Winograd tiles.
  // The channels in a block of weights. Towards x or y they do not depend on the input.
  Index source_block, result_block, source_blocks, result_blocks;
  Index panel;  // Columns of the GEMM's register tile.
  Weights weights;
  bool streams;      // The weights are too large to stay in a core's own caches.
  Index splits = 1;  // For kW: parts of the boxes that are summed separately.
  double cycles, thread_bytes, shared_bytes = 0;

  // A block holds a matrix of source by result channels for each point and each filter.
  Index block_size() const { return shape.points * shape.filters() * source_block * result_block; }
};

// Both are empty where the scratch would be too large.
std::optional<Blocking> forward_blocking(const ConvPlan& plan, const Shape& shape, Weights weights);
std::optional<Blocking> gradient_blocking(const ConvPlan& plan, const Shape& shape);
// Halves a weight gradient's blocks, which changes no sum, until a group has that many.
void narrow_blocks(Blocking& blocking, Index wanted);

// These run a blocking. They return false if the call needs another algorithm: for its exact sums,
// or because the transforms overflowed or met a weight that is not finite.
bool forward(const ConvPlan& plan, const Blocking& blocking, const ConvData& data,
             const void* packed);
bool weight_gradient(const ConvPlan& plan, const Blocking& blocking, const ConvData& data);

// Transforms the whole weight, block after block, behind a line that says if it needs exact sums.
Index packed_bytes(const ConvPlan& plan, const Blocking& blocking);
void pack(const ConvPlan& plan, const Blocking& blocking, const void* weight, void* packed);

}  // namespace tpe::cpu::winograd
