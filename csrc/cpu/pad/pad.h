// The CPU kernels of `pad` and `pad_adjoint`.
#pragma once

#include "plan/number.h"
#include "plan/pad.h"

namespace tpe::cpu {

void pad(const PadPlan& plan, Index element_size, const Fill& fill, const void* plain,
         void* padded);

void pad_adjoint(const PadPlan& plan, Number number, const void* padded, void* plain);

}  // namespace tpe::cpu
