// Looks for infinities and NaNs in an operand.
#pragma once

#include "plan/conv.h"

namespace tpe::cpu {

// Whether x (for kW) or w (for the others) is free of them.
bool is_factor_finite(const ConvPlan& plan, const ConvData& data);

}  // namespace tpe::cpu
