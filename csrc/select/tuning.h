// `tune()`: chooses among a problem's candidates by running them.
#pragma once

#include "select/select.h"

namespace tpe::select {

// Two results agree if they differ by no more than this share of the largest. Sums that cancel may
// differ by a tenth of that share of their typical size too.
inline double tolerance(Number number) {
  constexpr double kShares[] = {1e-3, 1e-9, 3e-2, 4e-3};  // In the order of `Number`.
  return kShares[static_cast<int>(number)];
}

// The fastest of a short list whose result agrees with stock's. Where stock is no candidate, or is
// not trusted, the cheapest of ours takes its place.
Selection tune(const Problem& problem, Candidates candidates, Device& device);

}  // namespace tpe::select
