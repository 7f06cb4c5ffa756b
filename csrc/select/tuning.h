// `tune()`: chooses among a problem's candidates by running them.
#pragma once

#include "select/select.h"

namespace tpe::select {

// The fastest of a short list whose result agrees with stock's. Where stock is no candidate, or is
// not trusted, the cheapest of ours takes its place.
Selection tune(const Problem& problem, Candidates candidates, Device& device);

}  // namespace tpe::select
