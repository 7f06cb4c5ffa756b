// What a convolution's results go through on their way out, while they are still in the cache:
//
//   result = activation(sum * scale + shift + residual)
//
// The activation of the input is `ConvPlan::input_slope`, and is applied by staging.
#pragma once

#include "plan/conv.h"

namespace tpe::cpu {

// The scales and shifts are dense arrays of the type that sums are made in, for every channel.
struct Epilogue {
  const void *scale = nullptr, *shift = nullptr;
  const void* residual = nullptr;  // With the result's dtype and strides.
  double slope = 1;                // Of a leaky ReLU. 1 is none, and 0 is ReLU.

  bool is_idle() const { return !scale && !residual && slope == 1; }
};

// Applies the epilogue to the whole target, for the algorithms that do not store tiles.
void finish_target(const ConvPlan& plan, const ConvData& data);

}  // namespace tpe::cpu
