// Recognises operands whose users count on more than a small error: on sums that stay whole, that
// keep their sign, or that a masked tap cannot touch. Only a direct sum gives that. A wrong yes
// costs only time, and ordinary operands are told apart after a few values.
#pragma once

#include "cpu/conv/winograd/term_sample.h"

namespace tpe::cpu::winograd {

// Towards x or y: whether a result channel has so few weights that they often have one sign by
// chance. Such a layer gains little, and is left to the other algorithms unless a test forces it.
inline bool has_tiny_filters(const ConvPlan& plan) {
  const Index sources = plan.target == Target::kY ? plan.x_channels : plan.y_channels;
  return 1.0 * sources * plan.total(&ConvAxis::kernel) < 20;
}

// Towards x or y: whether the weight is on a grid, or some result channel's weights have one sign,
// are on a grid of their own, or have a tap that is zero throughout.
bool weight_needs_exact_sums(const ConvPlan& plan, const void* weight);

// Towards w: whether both x and y are on a binary grid, as whole numbers are.
bool gradient_needs_exact_sums(const ConvPlan& plan, const ConvData& data,
                               const TermSample& sample);

}  // namespace tpe::cpu::winograd
