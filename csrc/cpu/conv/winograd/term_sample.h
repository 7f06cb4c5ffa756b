// Some of the terms of each tap of a weight gradient, spread over the batch and the map. Each is a
// pair of places in a channel of x and a channel of y, and none comes twice.
#pragma once

#include <atomic>
#include <cmath>
#include <mutex>

#include "cpu/conv/live_terms.h"
#include "cpu/conv/tiling.h"

namespace tpe::cpu::winograd {

class TermSample {
 public:
  struct Term {
    Index x, y;
  };
  // Rounding grows as the root of the number of terms, and so must a sample that outweighs it. Most
  // questions are settled by its first few, so the rest is listed only when they are not.
  enum Part { kFirst, kRest };

  explicit TermSample(const ConvPlan& plan)
      : plan_(plan), lists_(2 * plan.total(&ConvAxis::kernel)) {}

  const std::vector<Term>& terms(Index tap, Part part) const {
    List& list = lists_[2 * tap + part];
    if (list.is_made) return list.terms;
    const std::lock_guard lock(mutex_);
    if (!list.is_made) list.terms = make(tap, part), list.is_made = true;
    return list.terms;
  }

 private:
  static constexpr Index kRun = 8, kFirstRuns = 8, kRestPerFirst = 12;

  struct List {
    std::atomic<bool> is_made{false};
    std::vector<Term> terms;
  };

  std::vector<Term> make(Index tap, Part part) const {
    const int last = plan_.rank - 1;
    Terms terms[kMaxConvAxes];
    Extents size{};
    Index runs = 1;
    for (int a = last; a >= 0; tap /= plan_.axes[a--].kernel) {
      terms[a] = terms_of(Target::kW, plan_.axes[a], tap % plan_.axes[a].kernel);
      runs *= size[a] = ceil_div(greater(terms[a].count, 0), a == last ? kRun : 1);
    }
    // Steps of the golden ratio spread evenly, and one with no common factor repeats no run.
    Index step = 0.618034 * runs;
    while (runs > 0 && std::gcd(step, runs) != 1) ++step;
    const Index few = kFirstRuns + std::sqrt(runs) / 3;
    const Index most = part == kFirst ? few : kRestPerFirst * few;
    std::vector<Term> found;
    found.reserve(lesser(most, runs) * kRun);
    for (Index n = 0, run = runs / 2; n < lesser(most, runs); ++n, run = (run + step) % runs) {
      if (part == kRest && n < few) continue;
      Term line{0, 0};
      for (Index a = last - 1, rest = run / size[last]; a >= 0; rest /= size[a--]) {
        line = moved(line, a, terms[a], rest % size[a]);
      }
      const Index first = run % size[last] * kRun;
      for (Index t = first; t < lesser(first + kRun, terms[last].count); ++t) {
        found.push_back(moved(line, last, terms[last], t));
      }
    }
    return found;
  }

  Term moved(Term from, int a, const Terms& terms, Index t) const {
    const ConvAxis& axis = plan_.axes[a];
    return {from.x + source_of(axis.mode, axis.x_size, terms.i + t) * axis.x_stride,
            from.y + axis.y_source(terms.o + t * terms.o_step) * axis.y_stride};
  }

  const ConvPlan& plan_;
  mutable std::vector<List> lists_;
  mutable std::mutex mutex_;
};

}  // namespace tpe::cpu::winograd
