// Multiplies a source tile by a block of packed weights, in the way of each polyphase algorithm.
#pragma once

#include "cpu/conv/polyphase/packing.h"

namespace tpe::cpu {

template <class T>
class PhaseProduct {
 public:
  PhaseProduct(const PhaseBlocks& blocks, const PhaseTiles& tiles, const TileLayout& result,
               const PhaseWeights& weights, const Tiling& tiling)
      : kernels_(math_kernels<T>()),
        blocks_(blocks),
        phases_(*blocks.phases),
        weights_(weights),
        rank_(tiles.rank),
        from_y_(tiles.from_y),
        source_(from_y_ ? tiles.y_tile : tiles.x_tile),
        result_(result),
        row_pitch_(source_.pitch) {
    if (blocks.winograd_axes() > 0) allocate_points(tiling);
    list_ranges(tiles);
  }

  void set_box(const Extents& size) {
    if (size == size_) return;
    size_ = size;
    if (blocks_.planar()) {
      flat_ = flat_length(rank_, size, source_.pitch);
    } else if (blocks_.winograd_axes() == 0) {
      list_offsets(rank_, size, source_.pitch, rows_);
    } else {
      list_offsets(rank_, in_tiles(size), row_pitch_, rows_);
      list_offsets(rank_, in_tiles(size), per_tile(result_.pitch), result_corners_);
    }
  }

  // Call after each read of the source tile.
  void set_source(T* tile) {
    tile_ = tile;
    if (blocks_.winograd_axes() == 0) return;
    // A short box keeps the pitches of a whole one, so transform up to the last tile in use.
    const Index last = rows_.back() + last_displacement_;
    const Index row = row_pitch_[rank_ - 1];
    kernels_.winograd_input({blocks_.winograd_axes(), last / row + 1, depth(), tile,
                             source_corners_.data(), source_.pitch[phases_.paired_axis[1]],
                             source_.pitch[phases_.paired_axis[0]], points_->get(), row,
                             point_step_});
  }

  // `bias` is laid out as a row of the result tile, or null. If the packed weights come from far
  // away, `next` is the block after these, and otherwise null. Only Winograd, with few rows for
  // each weight, gains by fetching it.
  void multiply(const T* weights, const T* next, T* result, const T* bias, bool add) {
    Gemm<T> p{};
    p.add = add;
    p.single_steps = single_steps_;
    if (blocks_.winograd_axes() > 0) return multiply_points(p, weights, next, result, bias);
    if (from_y_) {
      p.ranges = ranges_.data();
      p.count = ranges_.size();
      return multiply_columns(p, weights, weights_.matrix(0).row, blocks_.in_block, result, bias);
    }
    for (size_t f = 0; f < phases_.families.size(); ++f) {
      const Phases::Family& family = phases_.families[f];
      const Index slot = blocks_.family_slot[f];
      p.ranges = ranges_.data() + family.first_shift;
      p.count = family.shifts;
      multiply_columns(p, weights, p.count ? weights_.matrix(family.first_shift).row : 0,
                       blocks_.width(f), result + slot * result_.plane,
                       bias ? bias + slot : nullptr);
    }
  }

 private:
  // Of the source's and the result's transformed tiles.
  Index depth() const { return from_y_ ? blocks_.y_slots : blocks_.in_block; }
  Index width() const { return round_up(from_y_ ? blocks_.in_block : blocks_.y_slots, kRowUnit); }

  Extents in_tiles(Extents size) const {
    for (int i = 0; i < blocks_.winograd_axes(); ++i) size[phases_.paired_axis[i]] /= 3;
    return size;
  }

  Extents per_tile(Extents pitch) const {
    for (int i = 0; i < blocks_.winograd_axes(); ++i) pitch[phases_.paired_axis[i]] *= 3;
    return pitch;
  }

  void allocate_points(const Tiling& tiling) {
    const Extents size = in_tiles(tiling.size_with_halo());
    list_offsets(rank_, size, per_tile(source_.pitch), source_corners_);
    row_pitch_ = pitches(rank_, size, padded_row(depth()));
    point_step_ = padded_row(source_corners_.size() * padded_row(depth()));
    points_.emplace(blocks_.points() * point_step_);
    product_step_ =
        padded_row(static_cast<Index>(volume(rank_, in_tiles(tiling.size()))) * width());
    products_.emplace(blocks_.points() * product_step_);
    // Columns that no run covers stay zero.
    if (!from_y_ && (phases_.families.size() > 1 || phases_.has_missing_taps())) {
      std::fill_n(products_->get(), blocks_.points() * product_step_, T{});
    }
  }

  void list_ranges(const PhaseTiles& tiles) {
    ranges_.reserve(phases_.shifts.size());
    for (size_t j = 0; j < phases_.shifts.size(); ++j) {
      const Index family = phases_.shifts[j].family, matrix = weights_.matrix(j).offset;
      if (matrix >= weights_.point_size()) continue;  // Winograd's other points.
      Index source = dot(rank_, tiles.displacement(phases_.shifts[j]), row_pitch_);
      last_displacement_ = greater(last_displacement_, source);
      if (from_y_) source += blocks_.family_slot[family] * source_.plane;
      const Index length = blocks_.across_groups()
                               ? (from_y_ ? phases_.families[family].members : 1)
                           : from_y_ ? blocks_.width(family)
                                     : blocks_.in_block;
      single_steps_ &= length == 1;
      ranges_.push_back(blocks_.planar() ? KRange{matrix, source, length}
                                         : KRange{source, matrix, length});
    }
  }

  void multiply_columns(Gemm<T>& p, const T* weights, Index row, Index columns, T* result,
                        const T* bias) {
    p.c = result;
    if (blocks_.planar()) {
      p.m = columns, p.a = weights, p.a_step = row, p.row_bias = bias;
      p.n = flat_, p.b = tile_, p.b_step = source_.plane, p.c_step = result_.plane;
      return kernels_.gemm(p);
    }
    p.m = rows_.size(), p.a = tile_, p.rows = rows_.data(), p.c_step = result_.pitch[rank_ - 1];
    p.n = columns, p.b = weights, p.b_step = row, p.column_bias = bias;
    if (!blocks_.across_groups()) return kernels_.gemm(p);
    p.n = p.a_step = p.b_step = blocks_.in_block;
    for (Index member = 0; member < columns; member += p.n) {
      p.b = weights + member, p.c = result + member;
      kernels_.lanes(p);
    }
  }

  void multiply_points(Gemm<T>& p, const T* weights, const T* next, T* result, const T* bias) {
    const bool add = std::exchange(p.add, false);
    p.m = rows_.size(), p.rows = rows_.data(), p.c_step = width();
    for (Index point = 0; point < blocks_.points(); ++point) {
      const T* const matrices = weights + point * weights_.point_size();
      T* const products = products_->get() + point * product_step_;
      p.a = points_->get() + point * point_step_;
      // A run is a product of its own for kY, and a stretch of the one sum for kX.
      live_.clear();
      const T* const after = point + 1 < blocks_.points() ? matrices + weights_.point_size() : next;
      Prefetch ahead{reinterpret_cast<const char*>(after),
                     weights_.point_size() * Index{sizeof(T)} / Prefetch::kStep};
      p.ahead = next ? &ahead : nullptr;
      for (const PhaseBlocks::Columns& run : blocks_.runs_at(point)) {
        const Phases::Family& family = phases_.families[run.family];
        p.ranges = ranges_.data() + (family.first_shift >> blocks_.winograd_axes());
        p.count = family.shifts >> blocks_.winograd_axes();
        p.b_step = weights_.matrix(family.first_shift).row;
        for (const KRange* whole = p.ranges; from_y_ && whole != p.ranges + p.count; ++whole) {
          live_.push_back({whole->a + run.first, whole->b + run.first * p.b_step, run.count});
        }
        if (from_y_) continue;
        p.n = run.count, p.b = matrices + run.first;
        p.c = products + blocks_.family_slot[run.family] + run.first;
        kernels_.gemm(p);
      }
      if (!from_y_) continue;
      p.ranges = live_.data(), p.count = live_.size();
      p.n = width(), p.b = matrices, p.c = products;
      kernels_.gemm(p);
    }
    kernels_.winograd_output({blocks_.winograd_axes(), p.m, width(), result, result_corners_.data(),
                              result_.pitch[phases_.paired_axis[1]],
                              result_.pitch[phases_.paired_axis[0]], products_->get(), p.c_step,
                              product_step_, add, bias});
  }

  const MathKernels<T>& kernels_;
  const PhaseBlocks& blocks_;
  const Phases& phases_;
  const PhaseWeights& weights_;
  const int rank_;
  const bool from_y_;
  const TileLayout &source_, &result_;

  Extents row_pitch_, size_{};  // The first is of the source tile, or of its transformed form.
  std::vector<KRange> ranges_, live_;
  bool single_steps_ = true;
  Indices rows_;
  Index flat_ = 0;
  const T* tile_ = nullptr;

  std::optional<Scratch<T>> points_, products_;
  Indices source_corners_, result_corners_;
  Index point_step_ = 0, product_step_ = 0, last_displacement_ = 0;
};

}  // namespace tpe::cpu
