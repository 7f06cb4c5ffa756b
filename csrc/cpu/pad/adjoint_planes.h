// `pad_adjoint` of many small planes, such as a batch of 8 x 8 maps.
#pragma once

#include "plan/number.h"
#include "plan/pad.h"

namespace tpe::cpu {

bool has_small_planes(const PadPlan& plan, Number number);
void pad_adjoint_of_small_planes(const PadPlan& plan, Number number, const void* padded,
                                 void* plain);

}  // namespace tpe::cpu
