// Stock PyTorch's estimate on the CPU.
#pragma once

#include "cpu/conv/conv.h"

namespace tpe::cpu {

// The cycles that a schedule of ours must stay under to take this problem from stock. `best` is the
// cheapest of them. `is_stocks_own` says that the caller called stock, under `enable()`.
double stock_cycles(const Candidate& best, bool is_stocks_own);

// Whether stock lacks instructions for this half type. Some of its kernels then sum in that type.
bool stock_emulates(Number number);

}  // namespace tpe::cpu
