// The geometry of the convolution operators. They are the partial derivatives of
//
//   sum  x[n, ci, i] * w[ci, co, k] * y[n, co, i * stride + k * dilation - offset]
//
// and the boundary modes continue, and the bias belongs to, one of x and y:
//
//                      modes   bias   towards y           towards x     towards w
//   transposed layer   x       y      conv_transpose      conv          conv_weight
//   plain layer        y       x      padded_conv_input   padded_conv   padded_conv_weight
//
// So a plain layer's input channels are y's, and its output channels are x's.
#pragma once

#include "plan/boundary.h"
#include "plan/layout.h"
#include "plan/number.h"

namespace tpe {

constexpr int kMaxSpatialAxes = 12;
constexpr int kMaxConvAxes = kMaxSpatialAxes + 1;

// Which of the three tensors is written.
enum class Target : int32_t { kY, kX, kW };

struct ConvAxis {
  Index x_size = 0, y_extent = 0, kernel, stride, dilation, offset;
  Index x_stride, y_stride, w_stride;
  // The sum runs over i in [begin, end): [0, x_size) in constant mode, and in the others every i
  // that can reach an output.
  Index begin, end;
  Mode mode;
  // With another mode than constant, y is seen already padded: `y_extent` and `offset` describe the
  // padded axis, whose element `y_before` is the first of the tensor's `y_size`.
  Mode y_mode = Mode::kConstant;
  Index y_before = 0, y_size = y_extent;

  // The element of the tensor y that index `o` of the sum reads.
  TPE_HOST_DEVICE Index y_source(Index o) const {
    return y_mode == Mode::kConstant ? o : source_of(y_mode, y_size, o - y_before);
  }
  TPE_HOST_DEVICE Index reach() const { return (kernel - 1) * dilation + 1; }
};

// Axis 0 is the batch, as an axis with one tap. Spatial axes with nothing to do are dropped.
// No size is zero.
struct ConvPlan {
  Target target;
  Number number;
  int rank;
  ConvAxis axes[kMaxConvAxes];
  Index groups, x_channels, y_channels;  // Channels of one group.
  Index x_channel_stride, y_channel_stride, w_x_stride, w_y_stride, bias_stride;
  bool transposed;
  // The slope of a leaky ReLU on the tensor that is read, towards x or y. 1 is none. CPU only.
  double input_slope = 1;

  // The channels that the bias has.
  Index biased_channels() const { return groups * (transposed ? y_channels : x_channels); }
  bool depthwise() const { return x_channels == 1 && y_channels == 1; }
  // The product of one field over the axes, as in `total(&ConvAxis::kernel)`.
  Index total(Index ConvAxis::* field) const {
    Index product = 1;
    for (int a = 0; a < rank; ++a) product *= axes[a].*field;
    return product;
  }
};

namespace cpu {
struct Epilogue;
}

// Only the target is written. `bias` may be null. It is written for kW, and otherwise read.
struct ConvData {
  void *x, *w, *y, *bias;
  const cpu::Epilogue* epilogue = nullptr;
};

struct ConvArguments {
  Indices stride, offset, dilation;
  Index groups;
  Indices modes;
  bool transposed = true;

  // The layer's own input and output.
  Target input() const { return transposed ? Target::kX : Target::kY; }
  Target output() const { return transposed ? Target::kY : Target::kX; }
  // What the operator for `target` calls its first argument.
  const char* source_name(Target target) const {
    return !transposed && target == input() ? "grad" : "input";
  }
};

struct ConvLayouts {
  Layout x, w, y;

  const Layout& operator[](Target target) const {
    return target == Target::kY ? y : target == Target::kX ? x : w;
  }
  Layout& operator[](Target target) {
    return target == Target::kY ? y : target == Target::kX ? x : w;
  }
};

// Checks the arguments, and fills in the target's layout from its spatial `size`.
void complete_layouts(Target target, ConvLayouts& layouts, const Indices& size,
                      const ConvArguments& arguments);

// Spatial axis `a` of checked arguments.
ConvAxis conv_axis(const ConvLayouts& layouts, const ConvArguments& arguments, Index a);

// Needs completed layouts, none of them empty.
ConvPlan plan_conv(Target target, Number number, const ConvLayouts& layouts,
                   const ConvArguments& arguments, Index bias_stride);

}  // namespace tpe
