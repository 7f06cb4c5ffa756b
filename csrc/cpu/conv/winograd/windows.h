// Sorts a box's results by what their own window holds. Staging notes each position's peak, which
// is its largest magnitude over the channels. A window's peak is the largest among its taps:
//
//   zero                            the result is the bias
//   NaN                             the result is NaN
//   infinite, or far below the      the result is summed directly
//   peak of its tile
//
// The transforms see infinities and NaNs as zeros, so the other results of their tiles stand.
#pragma once

#include <bit>
#include <limits>

#include "cpu/conv/finite.h"
#include "cpu/conv/winograd/shape.h"

namespace tpe::cpu::winograd {

template <class T>
class Windows {
 public:
  // A tap reads `phase` of the staged position that lies `shift` after the result's.
  struct WindowTap {
    Index shift, phase, number;
  };
  // Results to sum directly: their positions in the staged source, and places in the result's tile.
  struct Redone {
    Indices positions, places;
  };

  Windows(const ConvPlan& plan, const Shape& shape, const TileLayout& source,
          const TileLayout& result)
      : shape_(shape),
        source_(source),
        result_(result),
        row_(source.pitch[shape.rank - 1]),
        plane_(round_up(source.size / row_, kRowUnit)),
        taps_(shape.result_phases),
        slots_(shape.result_phases),
        redone_(shape.result_phases),
        peaks_(shape.source_phases * plane_ + kRowUnit),
        windows_(shape.result_phases * plane_) {
    for (int a = 0; a < shape.rank; ++a) pitch_[a] = source.pitch[a] / row_;
    for (Index tap = 0; tap < plan.total(&ConvAxis::kernel); ++tap) {
      Index shift = 0, phase = 0, rest = tap;
      for (Index a = shape.rank - 1, step = 1; a > 0; step *= shape.axes[a--].phases) {
        const Axis& axis = shape.axes[a];
        const Index k = rest % plan.axes[a].kernel, own = k / axis.phases;
        shift += (shape.to_y ? axis.shifts - 1 - own : own) * axis.spacing * pitch_[a];
        phase += k % axis.phases * step, rest /= plan.axes[a].kernel;
      }
      const Index of_result = shape.to_y ? phase : 0, of_source = phase - of_result;
      taps_[of_result].push_back({shift, of_source, tap});
      slots_[of_result].push_back(of_source * plane_ + shift);
    }
  }

  // Begins a box of that many tiles.
  void start(const Extents& tiles) {
    tiles_ = tiles, top_ = 0;
    length_ = flat_length(shape_.rank, shape_.source_box({{}, tiles}).size, pitch_);
    std::fill(peaks_.begin(), peaks_.end(), T{});
    finite_peaks_.clear();
  }

  // Takes in `count` more channels of the staged box.
  void note(const T* tile, Index count) { top_ = std::max(top_, raise(tile, count, peaks_)); }
  bool is_finite() const { return top_ < kInfinite; }

  // For a second pass over a box that is not finite: zeroes such values, and notes the others.
  void clean(T* tile, Index count) {
    finite_peaks_.resize(peaks_.size());
    zero_non_finite(tile, source_.size);
    raise(tile, count, finite_peaks_);
  }

  // Sorts the results in `filled`, and returns whether any needs more than the transforms.
  bool judge(const Box& filled) {
    const Index length = flat_length(shape_.rank, shape_.result_box({{}, tiles_}).size, pitch_);
    for (Index phase = 0; phase < shape_.result_phases; ++phase) {
      math_kernels<T>().column_peaks({peaks_.data(), slots_[phase].data(),
                                      static_cast<Index>(slots_[phase].size()), length,
                                      windows_.data() + phase * plane_});
    }
    // Most boxes have no window that is quiet even beside the whole box.
    Level<T> any_quiet = !is_finite();
    const Level<T> least = least_beside(top_);
    for_lines(filled, [&](Index phase, Index position, Index, Index count) {
      const T* const windows = windows_.data() + phase * plane_ + position;
      for (Index i = 0; i < count; ++i) any_quiet |= level(windows[i]) < least;
    });
    if (any_quiet) judge_tiles(), sort(filled);
    return any_quiet;
  }

  // These hold after `judge` has returned true. The first tile stays even if it is empty, since its
  // products show a weight that is not finite.
  void drop_empty_tiles(Indices& tiles) const {
    for (size_t i = 0; i < live_.size(); ++i) tiles[i] = tiles[live_[i]];
    tiles.resize(live_.size());
  }
  const Indices& results_of_tile() const { return places_of_tile_; }  // From its corner.
  const Indices& empty() const { return empty_; }
  const Indices& with_nan() const { return with_nan_; }
  bool has_redone() const { return has_redone_; }
  const Redone& redone(Index phase) const { return redone_[phase]; }
  const std::vector<WindowTap>& taps(Index phase) const { return taps_[phase]; }

 private:
  static constexpr Level<T> level(T peak) { return std::bit_cast<Level<T>>(peak); }
  static constexpr Level<T> kInfinite = level(std::numeric_limits<T>::infinity());
  // A window may be 2^kQuietOctaves below its tile. The worst scheme's error then stays under 1e-4
  // of the window's peak times the weights' summed magnitudes, in float32.
  static constexpr Level<T> kQuietOctaves = 7, kOctave = level(2) - level(1);

  static Level<T> least_beside(Level<T> peak) {
    return std::max<Level<T>>(peak - kQuietOctaves * kOctave, 1);
  }

  Level<T> raise(const T* tile, Index count, std::vector<T>& peaks) const {
    Level<T> top = 0;
    for (Index phase = 0; phase < shape_.source_phases; ++phase) {
      top = std::max(
          top, level(math_kernels<T>().row_peaks(tile + source_.phases[phase], row_, length_, count,
                                                 peaks.data() + phase * plane_)));
    }
    return top;
  }

  // Calls visit(phase, position, place, count) for each line of results that are stored.
  template <class Visit>
  void for_lines(const Box& filled, const Visit& visit) const {
    const int last = shape_.rank - 1;
    for (Index phase = 0; phase < shape_.result_phases; ++phase) {
      Extents first{}, size{};
      for (Index a = last, rest = phase; a >= 0; --a) {
        const Index phases = shape_.to_y ? shape_.axes[a].phases : 1, own = rest % phases;
        first[a] = ceil_div(filled.begin[a] - own, phases), rest /= phases;
        size[a] = ceil_div(filled.begin[a] + filled.size[a] - own, phases) - first[a];
      }
      for_each_index(
          last, size.data(), pitch_.data(), result_.pitch.data(), dot(shape_.rank, first, pitch_),
          dot(shape_.rank, first, result_.pitch) + result_.phases[phase],
          [&](Index position, Index place) { visit(phase, position, place, size[last]); });
    }
  }

  // Lists a tile's positions: those that it reads, and those of its results.
  void list_tile() {
    Extents reach{}, outputs{}, steps{}, places{};
    for (int a = 0; a < shape_.rank; ++a) {
      const Axis& axis = shape_.axes[a];
      reach[a] = axis.groups * axis.taps + axis.outputs - 1, outputs[a] = axis.outputs;
      steps[a] = axis.spacing * pitch_[a], places[a] = axis.spacing * result_.pitch[a];
    }
    for_each_index(shape_.rank, reach.data(), steps.data(), steps.data(), 0, 0,
                   [&](Index at, Index) {
                     for (Index phase = 0; phase < shape_.source_phases; ++phase)
                       slots_of_tile_.push_back(phase * plane_ + at);
                   });
    for_each_index(shape_.rank, outputs.data(), steps.data(), places.data(), 0, 0,
                   [&](Index position, Index place) {
                     positions_of_tile_.push_back(position);
                     for (Index phase : result_.phases) places_of_tile_.push_back(place + phase);
                   });
    least_.resize(plane_);
  }

  void judge_tiles() {
    if (least_.empty()) list_tile();
    const std::vector<T>& peaks = is_finite() ? peaks_ : finite_peaks_;
    shape_.list_corners(tiles_, pitch_, corners_);
    live_.clear();
    for (size_t tile = 0; tile < corners_.size(); ++tile) {
      Level<T> peak = 0;
      for (Index slot : slots_of_tile_) peak = std::max(peak, level(peaks[corners_[tile] + slot]));
      for (Index at : positions_of_tile_) least_[corners_[tile] + at] = least_beside(peak);
      if (peak > 0 || tile == 0) live_.push_back(tile);
    }
  }

  void sort(const Box& filled) {
    empty_.clear(), with_nan_.clear(), has_redone_ = false;
    for (Redone& redone : redone_) redone.positions.clear(), redone.places.clear();
    const Index step = result_.pitch[shape_.rank - 1];
    for_lines(filled, [&](Index phase, Index position, Index place, Index count) {
      for (; count > 0; --count, ++position, place += step) {
        const Level<T> peak = level(windows_[phase * plane_ + position]);
        if (peak == 0) {
          empty_.push_back(place);
        } else if (peak > kInfinite) {
          with_nan_.push_back(place);
        } else if (peak == kInfinite || peak < least_[position]) {
          redone_[phase].positions.push_back(position), redone_[phase].places.push_back(place);
          has_redone_ = true;
        }
      }
    });
  }

  const Shape& shape_;
  const TileLayout &source_, &result_;
  const Index row_, plane_;  // A slot is phase * plane_ + position.
  Extents pitch_{};          // In positions.
  // For each phase of the results.
  std::vector<std::vector<WindowTap>> taps_;
  std::vector<Indices> slots_;
  std::vector<Redone> redone_;

  Extents tiles_{};
  Index length_ = 0;
  Level<T> top_ = 0;
  bool has_redone_ = false;
  std::vector<T> peaks_, finite_peaks_, windows_;
  std::vector<Level<T>> least_;  // For each position: the quietest window that its tile can serve.
  Indices slots_of_tile_, positions_of_tile_, places_of_tile_, corners_, live_, empty_, with_nan_;
};

}  // namespace tpe::cpu::winograd
