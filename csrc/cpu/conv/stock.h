// The chooser's estimate for stock PyTorch. What we would lose goes to stock.
#pragma once

#include "plan/conv.h"

namespace tpe::cpu {

// It is close where stock is at its best, and generous to us where stock is known to be slow.
double stock_cycles(const ConvPlan& plan);

}  // namespace tpe::cpu
