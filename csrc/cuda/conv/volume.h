// The form in which the tuned convolution kernels take a plan.
#pragma once

#include <optional>

#include "plan/conv.h"

namespace tpe::cuda {

constexpr int kVolumeAxes = 3;

// How the sum sees one axis of x or y. It leaves out the positions outside [begin, end), and the
// mode folds the others into the tensor's `size` elements.
struct Window {
  Index begin, end, size, stride;
  Mode mode;
};

inline Window x_window(const ConvAxis& axis) {
  return {axis.begin, axis.end, axis.x_size, axis.x_stride, axis.mode};
}

// Index i of x meets position `begin + i * stride + k * dilation - offset` through tap k.
inline Window y_window(const ConvAxis& axis) {
  return {-axis.y_before, axis.y_extent - axis.y_before, axis.y_size, axis.y_stride, axis.y_mode};
}

// A plan with exactly three spatial axes, each of which folds at most once, and whose counts,
// offsets and coordinates fit an int.
struct Volume : ConvPlan {
  const ConvAxis& batch() const { return axes[0]; }
  const ConvAxis& spatial(int a) const { return axes[a + 1]; }
};

std::optional<Volume> as_volume(const ConvPlan& plan);

// The number of elements of x, w or y.
Index element_count(const ConvPlan& plan, Target tensor);

}  // namespace tpe::cuda
