// What a convolution's results go through on their way out, while they are still in the cache:
//
//   result = activation(sum * scale + shift + residual)
#pragma once

#include "plan/common.h"

namespace tpe::cpu {

struct Activation {
  // In the order of `Kind` in torch_pad_ext/_spec/neighbours.py.
  enum Kind {
    kLeakyRelu,  // With the slope `first`. 1 is no activation, and 0 is ReLU.
    kClamp,      // From `first` to `second`.
    kHardSwish,
    kHardSigmoid,
    kSilu,
    kGelu,
    kTanhGelu,
    kSigmoid,
    kTanh,
    kElu,    // With the alpha `first`.
    kSnake,  // x + inv_beta * sin(alpha * x)^2, with the epilogue's rows.
    kKinds
  };

  Kind kind = kLeakyRelu;
  double first = 1, second = 0;

  bool is_idle() const { return kind == kLeakyRelu && first == 1; }
};

// Any pointer may be null, but a shift needs a scale.
struct Epilogue {
  // Dense rows of the type that sums are made in, with a value for every channel.
  const void *scale = nullptr, *shift = nullptr, *alpha = nullptr, *inv_beta = nullptr;
  const void* residual = nullptr;  // With the result's dtype and strides.
  Activation activation;

  bool is_idle() const { return !scale && !residual && activation.is_idle(); }

  // That of the part of the result which starts so many bytes into it, and into the rows.
  Epilogue moved(Index tensor_bytes, Index row_bytes) const {
    const auto on = [](const void* data, Index bytes) -> const void* {
      return data ? static_cast<const char*>(data) + bytes : nullptr;
    };
    return {on(scale, row_bytes),    on(shift, row_bytes),       on(alpha, row_bytes),
            on(inv_beta, row_bytes), on(residual, tensor_bytes), activation};
  }
};

}  // namespace tpe::cpu
