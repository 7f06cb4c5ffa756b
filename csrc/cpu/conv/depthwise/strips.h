// Cuts a stretch of the last axis into the strips of `PixelStrip`, and lists what each reads.
//
// With g the common divisor of the stride and the dilation, positions of x that lie dilation / g
// apart, and taps that lie stride / g apart, both move by the same step in y. So every such class
// of positions is a stride-1 correlation with every such class of taps.
#pragma once

#include "cpu/conv/live_terms.h"
#include "cpu/runtime/instruction_set.h"

namespace tpe::cpu {

// The strips run along y if that is the target, and otherwise along x.
struct StripAxis {
  explicit StripAxis(const ConvPlan& plan)
      : axis(plan.axes[plan.rank - 1]),
        of_y(plan.target == Target::kY),
        tap_step(axis.stride / std::gcd(axis.stride, axis.dilation)),
        x_step(axis.dilation / std::gcd(axis.stride, axis.dilation)),
        size(of_y ? axis.y_extent : axis.x_size),
        length(PixelStrip::length(kernels().registers)),
        most_taps(TapRun::most_taps(kernels().vector_bytes)) {}

  Index y_step() const { return x_step * axis.stride; }
  Index step() const { return of_y ? y_step() : x_step; }
  Index classes() const { return lesser(tap_step, axis.kernel); }
  Index taps_in(Index tap_class) const { return ceil_div(axis.kernel - tap_class, tap_step); }
  // Each class of taps has neighbouring slots, in the order of the columns that they read.
  Index first_slot(Index tap_class) const {
    return tap_class * (axis.kernel / tap_step) + lesser(tap_class, axis.kernel % tap_step);
  }
  Index slot(Index tap) const {
    const Index tap_class = tap % tap_step, place = tap / tap_step;
    return first_slot(tap_class) + (of_y ? taps_in(tap_class) - 1 - place : place);
  }

  ConvAxis axis;
  bool of_y;
  Index tap_step, x_step, size, length, most_taps;
};

class Strips {
 public:
  struct Strip {
    Index first, count, runs, runs_end;
  };

  explicit Strips(const StripAxis& along) : along_(along), axis_(along.axis) {}

  void list(Index begin, Index end, Index most_taps) {
    strips.clear(), runs.clear(), columns.clear();
    const Index step = along_.step(), span = step * along_.length;
    for (; begin < end; begin += span) {
      for (Index first = begin; first < lesser(begin + step, end); ++first) {
        const Index count = lesser(ceil_div(end - first, step), along_.length);
        const Index before = runs.size();
        for (Index c = 0; c < along_.classes(); ++c) add_class(first, count, c, most_taps);
        strips.push_back({first, count, before, std::ssize(runs)});
      }
    }
  }

  std::vector<Strip> strips;
  std::vector<TapRun> runs;
  Indices columns;

 private:
  void add_class(Index first, Index count, Index tap_class, Index most_taps) {
    const Index taps = along_.taps_in(tap_class);
    Index start = first * axis_.stride + tap_class * axis_.dilation - axis_.offset;
    if (along_.of_y) {
      start = first + axis_.offset - (tap_class + (taps - 1) * along_.tap_step) * axis_.dilation;
      if (floor_mod(start, axis_.stride) != 0) return;
      start = floor_div(start, axis_.stride);
    }
    const Index step = along_.of_y ? along_.x_step : along_.y_step();
    for (Index done = 0, parts = ceil_div(taps, most_taps); parts > 0; --parts) {
      const Index part = ceil_div(taps - done, parts), column = columns.size();
      runs.push_back({part, along_.first_slot(tap_class) + done, column});
      columns.resize(column + along_.length + part - 1, PixelStrip::kEnd);
      for (Index i = 0; i < count + part - 1; ++i) {
        columns[column + i] = offset_of(start + (done + i) * step);
      }
      for (Index i = count + part - 2; i >= 0 && columns[column + i] < 0; --i) {
        columns[column + i] = PixelStrip::kEnd;
      }
      done += part;
    }
  }

  Index offset_of(Index at) const {
    if (!along_.of_y) {
      return at >= 0 && at < axis_.y_extent ? axis_.y_source(at) * axis_.y_stride
                                            : PixelStrip::kHole;
    }
    if (at < axis_.begin || at >= axis_.end) return PixelStrip::kHole;
    return source_of(axis_.mode, axis_.x_size, at) * axis_.x_stride;
  }

  const StripAxis& along_;
  const ConvAxis& axis_;
};

}  // namespace tpe::cpu
