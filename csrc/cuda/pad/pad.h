// The pad and its adjoint. The row kernels may run only where their `can_` holds, and the general
// ones take any plan.
#pragma once

#include "cuda/runtime/context.h"
#include "cuda/runtime/index.h"
#include "plan/number.h"
#include "plan/pad.h"

namespace tpe::cuda {

struct PadCall {
  PadPlan plan;
  Index element_size;
  Fill fill;
  const void* plain;
  void* padded;  // Aligned to 16 bytes, as the allocator's memory is.
};

struct AdjointCall {
  const PadPlan& plan;
  Number number;
  const void* padded;
  void* plain;
};

// Each picks its kernel.
void pad(Context& context, const PadCall& call);
void pad_adjoint(Context& context, const AdjointCall& call);

// `wide` asks for 64-bit indices.
bool can_pad_rows(const PadPlan& plan, Index element_size, bool wide);
void pad_rows(Context& context, const PadCall& call, bool wide);
void pad_general(Context& context, const PadCall& call);

bool can_adjoint_rows(const PadPlan& plan, bool wide);
void adjoint_rows(Context& context, const AdjointCall& call, bool wide);
void adjoint_general(Context& context, const AdjointCall& call);

// The distance from the first element that a pad reads to just past the last one.
inline Index read_span(const PadPlan& plan, PadDirection direction) {
  Index span = 1;
  for (int a = 0; a < plan.rank; ++a) {
    const PadAxis& axis = plan.axes[a];
    span += direction == PadDirection::kForward ? (axis.plain_size - 1) * axis.plain_stride
                                                : (axis.padded_size - 1) * axis.padded_stride;
  }
  return span;
}

inline Index count_of(const PadPlan& plan, Index PadAxis::* size) {
  Index count = 1;
  for (int a = 0; a < plan.rank; ++a) count *= plan.axes[a].*size;
  return count;
}

// Whether every axis folds once, and 32-bit indices are enough unless `wide` is set.
inline bool is_simple(const PadPlan& plan, PadDirection direction, bool wide) {
  for (int a = 0; a < plan.rank; ++a) {
    const PadAxis& axis = plan.axes[a];
    const Index largest =
        greater(greater(axis.plain_size, axis.padded_size), std::abs(axis.before));
    if (!wide && largest >= kMaxCount32 / 2) return false;
    if (!folds_once(axis.mode, axis.window, -axis.before, axis.padded_size - axis.before)) {
      return false;
    }
  }
  return wide ||
         greater(read_span(plan, direction), count_of(plan, &PadAxis::padded_size)) < kMaxCount32;
}

}  // namespace tpe::cuda
