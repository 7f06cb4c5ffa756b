// Moves blocks of the weight to and from the points.
#pragma once

#include "cpu/conv/weights.h"
#include "cpu/conv/winograd/blocking.h"

namespace tpe::cpu::winograd {

// Blocks are numbered by group, then by result channels, then by source channels.
struct Block {
  Block(const Blocking& blocking, Index index)
      : group(index / blocking.source_blocks / blocking.result_blocks),
        result(index / blocking.source_blocks % blocking.result_blocks * blocking.result_block),
        source(index % blocking.source_blocks * blocking.source_block),
        results(lesser(blocking.result_block, blocking.shape.result_channels - result)),
        sources(lesser(blocking.source_block, blocking.shape.source_channels - source)) {}

  Index group, result, source;  // The last two are its first channels within the group.
  Index results, sources;
};

// A transformed block lies as [point][panel][filter][source channel][column], so that the GEMM
// reads it in order. Before the transform, rows of it lie as [source channel][filter][tap][column].
class Filters {
 public:
  // So many source channels are moved at a time, which keeps their taps in the first-level cache.
  static constexpr Index kRows = 16;

  Filters(const ConvPlan& plan, const Blocking& blocking)
      : blocking_(blocking),
        shape_(blocking.shape),
        row_(padded_row(shape_.filters() * shape_.filter_taps * blocking.result_block)),
        group_stride_(plan.x_channels * plan.w_x_stride),
        source_stride_(shape_.to_y ? plan.w_x_stride : plan.w_y_stride),
        result_stride_(shape_.to_y ? plan.w_y_stride : plan.w_x_stride) {
    const Indices slots = shape_.tap_slots();
    map_ = TapMap(
        plan.number, tap_offsets(plan), kRows, source_stride_, result_stride_,
        [&](Index row, Index tap) { return row * row_ + slots[tap] * blocking.result_block; });
    for (Index row = 0; row < kRows; ++row) corners_[row] = row * row_;
  }

  Index row() const { return row_; }
  Index matrix_size() const { return blocking_.source_block * blocking_.panel; }
  Index panel_size() const { return shape_.filters() * matrix_size(); }
  // With a line to spare, so that the points do not share the cache's sets.
  Index point_step() const { return blocking_.block_size() / shape_.points + kRowUnit; }
  Index block_step() const { return shape_.points * point_step(); }

  // `taps` is scratch for kRows rows. It must be zero at first, and keeps the missing taps so.
  template <class T>
  void pack_rows(const void* weight, const Block& block, Index row, T* taps, T* points) const {
    const Index rows = lesser(kRows, block.sources - row);
    if (rows <= 0) return;
    map_.read(weight, first(block, row), rows, block.results, taps);
    transform(Transform::kG, row, rows, block.results, taps, points);
  }

  // A weight gradient's way back. `taps` holds all of the block's rows.
  template <class T>
  void to_taps(const Block& block, T* points, T* taps) const {
    for (Index row = 0; row < block.sources; row += kRows) {
      transform(Transform::kGt, row, lesser(kRows, block.sources - row), block.results,
                taps + row * row_, points);
    }
  }

  // Returns whether every value was finite.
  template <class T>
  bool write(void* weight, const Block& block, const T* taps) const {
    bool finite = true;
    for (Index row = 0; row < block.sources; row += kRows) {
      finite &= map_.write(weight, first(block, row), lesser(kRows, block.sources - row),
                           block.results, taps + row * row_);
    }
    return finite;
  }

  // Where a row of a block starts in the weight.
  Index first(const Block& block, Index row) const {
    return block.group * group_stride_ + (block.source + row) * source_stride_ +
           block.result * result_stride_;
  }
  Index source_stride() const { return source_stride_; }
  Index result_stride() const { return result_stride_; }

 private:
  template <class T>
  void transform(Transform transform, Index row, Index rows, Index columns, T* taps,
                 T* points) const {
    const Index width = blocking_.result_block, panel = blocking_.panel;
    WinogradTiles<T> job{shape_.nested, rows};
    job.corners = corners_, job.tile_step = panel, job.point_step = point_step();
    job.inner_step = width, job.outer_step = kSchemes[shape_.scheme].taps * width;
    points += row * panel;
    for (Index column = 0; column < columns; column += panel, points += panel_size()) {
      job.width = lesser(panel, columns - column);
      for (Index filter = 0; filter < shape_.filters(); ++filter) {
        job.spatial = taps + filter * shape_.filter_taps * width + column;
        job.points = points + filter * matrix_size();
        math_kernels<T>().winograd(shape_.scheme, transform, job);
      }
    }
  }

  const Blocking& blocking_;
  const Shape& shape_;
  const Index row_, group_stride_, source_stride_, result_stride_;
  TapMap map_;
  Index corners_[kRows];
};

}  // namespace tpe::cpu::winograd
