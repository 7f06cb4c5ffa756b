// Simplifies a plan before the algorithms see it.
#pragma once

#include <array>
#include <utility>

#include "plan/conv.h"

namespace tpe::cpu {

// A plan without the taps that fall wholly on zero padding, and how far its weight starts from the
// given one, in elements. A weight gradient keeps all its taps. On a causal video layer's first
// frame, two taps of three go.
struct Trimmed {
  explicit Trimmed(const ConvPlan& whole);

  ConvPlan plan;
  Index first_weight = 0;
  // Where taps were dropped, the first and the last that are left, counting from 1 in row-major
  // order.
  std::array<Index, 2> kept_taps{};
  // A y of one channel and a long stride, as in an STFT or its inverse, is seen as frames of one
  // stride each. A frame's elements are its channels, which fills Winograd's vectors.
  bool has_frames = false;
};

// Whether each position of x meets just the same position of y.
inline bool passes_through(const ConvAxis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.offset == 0 && axis.y_before == 0 &&
         axis.x_size == axis.y_size;
}

// The same plan, with its last axes from `first` on as one, as far as they only pass positions
// through and lie end to end in both tensors.
ConvPlan flattened(ConvPlan plan, int first);

// Causal video models prepend their zero frames themselves. This is the number of them at the start
// of a plain layer's input, if some taps meet nothing else. They may count as padding if the weight
// is finite, since a zero still turns any other weight into NaN.
Index zero_frames(const ConvPlan& plan, const void* y);

// The same call, with so many frames as padding.
std::pair<ConvPlan, ConvData> without_frames(ConvPlan plan, ConvData data, Index frames);

}  // namespace tpe::cpu
