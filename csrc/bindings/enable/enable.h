// The kernels that `enable` puts in place of stock's. They change speed and rounding only: a call
// that is not proved to behave the same goes back to stock.
//
// Torch reads its table of kernels without a lock, and keeps copies of the entries. So they are
// registered once and never removed, and pass every call on while `is_on` is false.
#pragma once

#include <atomic>

#include "bindings/tensor.h"
#include "select/settings.h"

namespace tpe::enable {

using Library = torch::stable::detail::StableLibrary;

// Why a call is left to stock whatever its speed, or null if it is not.
using Reason = const char*;

// Set while a frozen module that calls stock's functions runs. Only the CPU's library sees it.
inline thread_local bool is_on_in_thread = false;

inline bool is_on() { return select::settings().enabled || is_on_in_thread; }

inline std::atomic<Index> pads_run{0};  // For tests.

}  // namespace tpe::enable
