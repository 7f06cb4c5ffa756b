// Holds each element of a weight gradient to a rounding error of 1e-4, in float32, of the summed
// magnitudes of its own terms. `Rounding` estimates how large that sum must be, and `Audit` looks
// for proof that it is: first in the element itself, and then in a sample of its terms. Without
// proof, one of its two channels fails, and is summed again directly.
//
// A tenth of ordinary elements fall below the estimate by chance, too many to examine. All are that
// fall far below it, and all whose estimate is more than their channels' usual values explain, as
// in a sparse channel or beside a spike. Anything else, such as two masks that do not overlap,
// spoils whole taps or channels, so a share of the pairs shows it.
#pragma once

#include "cpu/conv/winograd/filters.h"
#include "cpu/conv/winograd/term_sample.h"
#include "cpu/conv/winograd/tiles.h"

namespace tpe::cpu::winograd {

constexpr double kFarBelow = 1.0 / 32;

// The sums at the points are what Gt cancels against each other, so its error follows the largest.
// With two axes, the points of the diagonal stand for all.
// Large products can also cancel within a point, which the channels' peaks allow for.
template <class T>
class Rounding {
 public:
  Rounding(const Blocking& blocking, const Filters& filters)
      : blocking_(blocking),
        filters_(filters),
        peaks_{std::vector<T>(blocking.source_block + kRowUnit),
               std::vector<T>(blocking.result_block + kRowUnit)} {
    const Shape& shape = blocking.shape;
    const Matrix g = matrix_of(kSchemes[shape.scheme], Transform::kG);
    for (Index point = 0; point < shape.points; point += shape.nested > 1 ? g.rows + 1 : 1) {
      double scale = kOfPoints;
      for (Index axis = 0, rest = point; axis < shape.nested; ++axis, rest /= g.rows) {
        const double* const row = g.at[rest % g.rows];
        const auto [low, high] = std::minmax_element(row, row + g.columns);
        scale *= std::max(-*low, *high);
      }
      points_.push_back(point * filters.point_step()), scales_.push_back(scale);
    }
  }

  void forget(bool of_x) { std::fill(peaks_[of_x].begin(), peaks_[of_x].end(), T{}); }

  // Takes in `count` staged channels, from the block's `first` on.
  void note(bool of_x, const T* tile, const Indices& rows, Index first, Index count) {
    math_kernels<T>().column_peaks({tile, rows.data(), static_cast<Index>(rows.size()), count,
                                    peaks_[of_x].data() + first, true});
  }

  // Writes kFarBelow of what the terms must sum to, as [filter][source channel][column].
  void estimate(const Block& block, const T* sums, T* needed) const {
    for (Index filter = 0; filter < blocking_.shape.filters(); ++filter) {
      for (Index row = 0; row < block.sources; ++row) {
        const Index at = filter * filters_.matrix_size() + row * blocking_.panel;
        const T peak = kOfPeaks * peaks_[0][row];
        for (Index c = 0; c < block.results; ++c) needed[at + c] = peak * peaks_[1][c];
        math_kernels<T>().column_peaks({sums + at, points_.data(), std::ssize(points_),
                                        block.results, needed + at, true, scales_.data()});
      }
    }
  }

 private:
  static constexpr T kOfPoints = 0.01 * kFarBelow, kOfPeaks = 0.01 * kFarBelow;

  const Blocking& blocking_;
  const Filters& filters_;
  std::vector<T> peaks_[2];  // Of each channel of y, and of x.
  Indices points_;
  std::vector<T> scales_;
};

template <class T>
class Audit {
 public:
  Audit(const ConvPlan& plan, const Blocking& blocking, const Filters& filters,
        const ConvData& data, const TermSample& sample)
      : plan_(plan),
        blocking_(blocking),
        filters_(filters),
        data_(data),
        sample_(sample),
        slots_(blocking.shape.tap_slots()),
        period_(period_of_pairs()),
        channels_{std::vector<Channel>(plan.groups * plan.y_channels),
                  std::vector<Channel>(plan.groups * plan.x_channels)} {}

  // A block's taps, and behind them the estimate. Both add up over the splits.
  static Index block_size(const Blocking& blocking, const Filters& filters) {
    return blocking.source_block * filters.row() + filters.panel_size();
  }

  // Threads may check blocks side by side.
  void check(const Block& block, const T* taps) {
    const T* const estimates = taps + blocking_.source_block * filters_.row();
    const Index width = blocking_.result_block, count = block.results;
    const auto find_below = math_kernels<T>().find_below;
    const Index x = block.group * plan_.x_channels + block.result;
    std::vector<T> usual(count), limits(count + kRowUnit);
    for (Index c = 0; c < count; ++c) usual[c] = usual_value(true, x + c);
    const T usual_share = kUsualRoots * kFarBelow * std::sqrt(plan_.total(&ConvAxis::x_size));
    for (Index row = 0; row < block.sources; ++row) {
      const Index y = block.group * plan_.y_channels + block.source + row;
      const Index first_of_share = floor_mod(y - x, period_);
      const T explained = usual_share * usual_value(false, y);
      const T* limited = nullptr;
      for (size_t tap = 0; tap < slots_.size(); ++tap) {
        const T* const values = taps + row * filters_.row() + slots_[tap] * width;
        const Index filter = floor_div(slots_[tap], blocking_.shape.filter_taps);
        const T* const low = estimates + filter * filters_.matrix_size() + row * width;
        if (std::exchange(limited, low) != low) {
          for (Index c = 0; c < count; ++c) {
            limits[c] = low[c] * (low[c] > explained * usual[c] ? T{1 / kFarBelow} : T{1});
          }
        }
        for (Index c = 0; (c = find_below(values, limits.data(), c, count)) < count; ++c) {
          examine(x + c, y, tap, low[c] / kFarBelow);
        }
        for (Index c = first_of_share; c < count; c += period_) {
          const T needed = low[c] / kFarBelow;
          if (std::abs(values[c]) >= needed || reaches(x + c, y, tap, needed)) continue;
          blamed(x + c, y).has_failed = true;
          unexplained_ += !is_sparse(true, x + c) && !is_sparse(false, y);
        }
      }
    }
  }

  // Whether the share has failures that sparse channels do not account for.
  bool has_failed_whole() const { return unexplained_ * kExcused > elements() / period_; }

  Indices failed(bool of_x) const {
    Indices found;
    for (size_t c = 0; c < channels_[of_x].size(); ++c) {
      if (channels_[of_x][c].has_failed) found.push_back(c);
    }
    return found;
  }

 private:
  struct Channel {
    std::atomic<bool> has_failed{false};
    std::atomic<T> usual{-1};
  };

  // One failure in so many is chance.
  static constexpr Index kExcused = 2048;
  // An ordinary estimate is under this many times the product of its channels' usual values and the
  // root of the number of terms.
  static constexpr double kUsualRoots = 2;

  Index elements() const {
    return plan_.groups * plan_.x_channels * plan_.y_channels * std::ssize(slots_);
  }

  // One pair in so many is examined. That costs as the root of the number of terms does.
  Index period_of_pairs() const {
    const Index affordable = 1600 / std::sqrt(plan_.total(&ConvAxis::x_size));
    const Index in_each_channel = lesser(plan_.x_channels, plan_.y_channels) / 4;
    return greater(std::min({affordable, in_each_channel, elements() / kExcused}), 1);
  }

  bool is_sparse(bool of_x, Index c) { return usual_value(of_x, c) == 0; }

  // A sparse channel is the likelier cause.
  Channel& blamed(Index x, Index y) {
    return is_sparse(false, y) && !is_sparse(true, x) ? channels_[0][y] : channels_[1][x];
  }

  // Which channels fail does not depend on the order of these calls.
  void examine(Index x, Index y, Index tap, T needed) {
    const bool may_be_known = channels_[1][x].has_failed || channels_[0][y].has_failed;
    if (may_be_known && blamed(x, y).has_failed) return;
    if (!reaches(x, y, tap, needed)) blamed(x, y).has_failed = true;
  }

  // A term that is not finite counts as proof, since it will replace the element.
  bool reaches(Index x, Index y, Index tap, T needed) const {
    bool found = false;
    with_number(plan_.number, [&](auto zero) {
      using S = decltype(zero);
      const S* const xs = static_cast<const S*>(data_.x) + x * plan_.x_channel_stride;
      const S* const ys = static_cast<const S*>(data_.y) + y * plan_.y_channel_stride;
      double sum = 0;
      for (const auto part : {TermSample::kFirst, TermSample::kRest}) {
        for (const TermSample::Term& term : sample_.terms(tap, part)) {
          sum += std::abs(double{widen(xs[term.x])} * widen(ys[term.y]));
          if ((found = !(sum < needed))) return;
        }
      }
    });
    return found;
  }

  // The median of a channel's first sampled magnitudes that are not zero, or zero unless they are
  // an eighth of the sample.
  T usual_value(bool of_x, Index c) {
    std::atomic<T>& known = channels_[of_x][c].usual;
    if (known >= 0) return known;
    const auto& terms = sample_.terms(slots_.size() / 2, TermSample::kFirst);
    constexpr Index kKept = 9;
    const Index wanted = terms.size() / 8 + 1, kept = lesser(wanted, kKept);
    T found[kKept];
    Index count = 0;
    with_number(plan_.number, [&](auto zero) {
      const auto* const values = static_cast<const decltype(zero)*>(of_x ? data_.x : data_.y) +
                                 c * (of_x ? plan_.x_channel_stride : plan_.y_channel_stride);
      for (auto term = terms.begin(); term != terms.end() && count < wanted; ++term) {
        const T value = std::abs(widen(values[of_x ? term->x : term->y]));
        if (value > 0 && std::isfinite(value)) found[count++ % kept] = value;
      }
    });
    if (count < wanted) return known = 0;
    std::nth_element(found, found + kept / 2, found + kept);
    return known = found[kept / 2];
  }

  const ConvPlan& plan_;
  const Blocking& blocking_;
  const Filters& filters_;
  const ConvData& data_;
  const TermSample& sample_;
  const Indices slots_;
  const Index period_;
  std::atomic<Index> unexplained_{0};
  std::vector<Channel> channels_[2];  // Of y, and of x.
};

// Sums the weight gradient of these channels directly. Returns false if they are so many that the
// whole call had better be.
bool redo_channels(const ConvPlan& plan, const ConvData& data, const Indices& of_x,
                   const Indices& of_y);

}  // namespace tpe::cpu::winograd
