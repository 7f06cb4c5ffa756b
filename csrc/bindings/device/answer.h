// The selector's answer, for `explain` and `report`.
#pragma once

#include <algorithm>

#include "select/select.h"

namespace tpe {

// The basis, the workspace, the estimate in nanoseconds, and then the name as characters, since the
// stable ABI leaks strings. `Choice` in _ops/select.py reads it.
inline Indices answer(std::string_view name, select::Basis basis = select::Basis::kRule,
                      Index workspace = 0, double seconds = 0) {
  Indices values{static_cast<Index>(basis), workspace,
                 static_cast<Index>(std::clamp<double>(seconds * 1e9, 0, kMaxExtent))};
  values.insert(values.end(), name.begin(), name.end());
  return values;
}

inline Indices answer(const select::Selection& selection) {
  const select::Candidate& chosen = *selection.candidate;
  return answer(chosen.name, selection.basis, chosen.workspace, chosen.estimate);
}

}  // namespace tpe
