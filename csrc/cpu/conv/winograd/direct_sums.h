// Sums directly the results that windows.h has picked out of a box, as a GEMM whose rows they are.
#pragma once

#include "cpu/conv/winograd/filters.h"
#include "cpu/conv/winograd/tiles.h"
#include "cpu/conv/winograd/windows.h"

namespace tpe::cpu::winograd {

template <class T>
class DirectSums {
 public:
  DirectSums(const ConvPlan& plan, const Blocking& blocking, const Filters& filters,
             const Extents& most_tiles)
      : shape_(blocking.shape),
        filters_(filters),
        width_(blocking.result_block),
        depth_(lesser(kDepth, shape_.source_channels)),
        layout_(staged_layout(shape_.rank, shape_.source_box({{}, most_tiles}).size,
                              shape_.source_phases, shape_.source_channels)),
        map_(shape_.source, layout_),
        source_(layout_),
        taps_(plan.number, tap_offsets(plan), depth_, filters.source_stride(),
              filters.result_stride(),
              [&](Index row, Index tap) { return (tap * depth_ + row) * width_; }),
        weights_(plan.total(&ConvAxis::kernel) * depth_ * width_) {}

  // Stages all of one group's channels for a box of tiles.
  void read(const void* tensor, const Box& tiles, Index first_channel) {
    map_.move_to(shape_.source_box(tiles));
    source_.read(map_, tensor, first_channel, shape_.source_channels);
  }

  void sum(const void* weight, Block block, const Windows<T>& windows, const T* bias, T* tile) {
    const Index row = layout_.pitch[shape_.rank - 1];
    rows_.clear();
    for (Index phase = 0; phase < shape_.result_phases; ++phase) {
      for (Index position : windows.redone(phase).positions) rows_.push_back(position * row);
    }
    sums_.resize(rows_.size() * width_);
    for (block.source = 0; block.source < shape_.source_channels; block.source += depth_) {
      const Index depth = lesser(depth_, shape_.source_channels - block.source);
      taps_.read(weight, filters_.first(block, 0), depth, block.results, weights_.data());
      Gemm<T> gemm{0, block.results, source_.get() + block.source, rows_.data()};
      gemm.b = weights_.data(), gemm.b_step = gemm.c_step = width_;
      gemm.c = sums_.data(), gemm.add = block.source > 0;
      for (Index phase = 0; phase < shape_.result_phases; ++phase) {
        ranges_.clear();
        for (const auto& tap : windows.taps(phase)) {
          ranges_.push_back(
              {tap.shift * row + layout_.phases[tap.phase], tap.number * depth_ * width_, depth});
        }
        gemm.ranges = ranges_.data(), gemm.count = ranges_.size();
        gemm.m = windows.redone(phase).places.size();
        math_kernels<T>().gemm(gemm);
        gemm.rows += gemm.m, gemm.c += gemm.m * width_;
      }
    }
    const T* sums = sums_.data();
    for (Index phase = 0; phase < shape_.result_phases; ++phase) {
      for (Index place : windows.redone(phase).places) {
        for (Index c = 0; c < block.results; ++c) tile[place + c] = sums[c] + bias[c];
        sums += width_;
      }
    }
  }

 private:
  static constexpr Index kDepth = 32;  // Source channels whose weights are read at a time.

  const Shape& shape_;
  const Filters& filters_;
  const Index width_, depth_;
  const TileLayout layout_;  // It numbers its positions as the tile that `Windows` saw does.
  TileMap map_;
  SourceTile<T> source_;
  const TapMap taps_;
  std::vector<T> weights_, sums_;  // As [tap][source channel][column], and [result][column].
  Indices rows_;
  std::vector<KRange> ranges_;
};

}  // namespace tpe::cpu::winograd
