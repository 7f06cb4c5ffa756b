// The six convolution operators on any device: checks, planning and allocation. They are two
// families of three, which differ in whether y or x is the layer's output (see plan/conv.h).
#pragma once

#include <tuple>

#include "bindings/ops/pads.h"
#include "bindings/ops/pass.h"

namespace tpe {

// A pass that computes x or y from the other one.
struct ConvCall : Pass {
  ConvCall(Target target, const Tensor& input, const Tensor& weight,
           const std::optional<Tensor>& bias, const Indices& size, const ConvArguments& arguments)
      : Pass{target, arguments, &input, &weight, bias}, input(input), weight(weight) {
    layouts[source()] = checked_layout(arguments.source_name(target), input);
    layouts.w = checked_layout("weight", weight);
    complete_layouts(target, layouts, size, arguments);
    check_matches("weight", weight, input);
    if (bias) {
      const Indices sizes = checked_layout("bias", *bias).sizes;
      const Index channels = layouts[target].sizes[1];
      check(sizes == Indices{channels}, "bias must have shape [", channels, "], got shape ", sizes);
      check_matches("bias", *bias, input);
    }
    number = checked_number(input);
  }

  const Tensor &input, &weight;
};

template <class Device>
Tensor run_convolution(const ConvCall& call) {
  Device device(call.input);
  if (call.has_sums()) return device.convolve(call).written;
  Tensor output = call.allocate(device).written;
  if (!call.bias) return torch::stable::zero_(output);
  Tensor channels_inner = torch::stable::transpose(output, 1, -1);
  torch::stable::copy_(channels_inner, *call.bias);
  return output;
}

// `conv_transpose` and `padded_conv`.
template <class Device, bool kTransposed>
Tensor layer_output(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                    const Indices& output_size, const Indices& stride, const Indices& offset,
                    const Indices& dilation, int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, kTransposed};
  return run_convolution<Device>({arguments.output(), input, weight, bias, output_size, arguments});
}

// `conv` and `padded_conv_input`.
template <class Device, bool kTransposed>
Tensor input_gradient(const Tensor& grad, const Tensor& weight, const Indices& size,
                      const Indices& stride, const Indices& offset, const Indices& dilation,
                      int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, kTransposed};
  const ConvCall call(arguments.input(), grad, weight, std::nullopt, size, arguments);
  if (all_constant(modes) || !call.has_sums()) return run_convolution<Device>(call);

  // Compute the gradient of the extended input, then fold it. Half types make both steps in
  // float32, so that they are rounded once.
  Indices extended = size, shifted = offset, widths;
  for (Index a = static_cast<Index>(modes.size()) - 1; a >= 0; --a) {
    const ConvAxis axis = conv_axis(call.layouts, arguments, a);
    Index begin = kTransposed ? axis.begin : -axis.y_before;
    Index end = kTransposed ? axis.end : axis.y_extent - axis.y_before;
    const Index step = kTransposed ? axis.stride : -1;  // The offset's, for one more input before.
    if (modes[a] != 0) {  // A range far from the axis reads what a near one does.
      const Index period = greater(period_of(static_cast<Mode>(modes[a]), size[a]), 1);
      const Index away = greater(begin - size[a], 0) + lesser(end, 0);
      const Index skipped = away / period * period;
      begin -= skipped, end -= skipped, shifted[a] -= skipped * step;
    }
    const Index before = greater(-begin, 0), after = greater(end - size[a], 0);
    extended[a] += before + after;
    shifted[a] += before * step;
    widths.insert(widths.end(), {before, after});
  }
  Device device(grad);
  const auto converted = [&](const Tensor& tensor, const Layout& layout, int32_t dtype) {
    Tensor result = device.allocate(layout, dtype);
    return torch::stable::copy_(result, tensor);
  };
  const auto widened = [&](const Tensor& tensor) {
    if (size_of(call.number) > 2) return tensor;
    const Layout layout = layout_of(tensor);
    return converted(tensor, dense_layout(layout.sizes, is_channels_last(layout)),
                     aoti_torch_dtype_float32());
  };
  const Tensor unfolded =
      input_gradient<Device, kTransposed>(widened(grad), widened(weight), extended, stride, shifted,
                                          dilation, groups, Indices(modes.size(), 0));
  const Tensor folded =
      pad_adjoint<Device>(unfolded, widths, Indices(modes.rbegin(), modes.rend()));
  const Layout& layout = call.layouts[call.target];
  const bool done = size_of(call.number) > 2 && layout_of(folded).strides == layout.strides;
  return done ? folded : converted(folded, layout, dtype_code(grad));
}

// `conv_weight` and `padded_conv_weight`: the gradients of the weight and the bias. The second is
// empty unless `bias` is set.
template <class Device, bool kTransposed>
std::tuple<Tensor, Tensor> weight_gradient(const Tensor& input, const Tensor& grad, bool bias,
                                           const Indices& kernel_size, const Indices& stride,
                                           const Indices& offset, const Indices& dilation,
                                           int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, kTransposed};
  Pass pass{Target::kW, arguments, &input, &grad, std::nullopt, bias};
  pass.layouts[arguments.input()] = checked_layout("input", input);
  const Layout& of_grad = pass.layouts[arguments.output()] = checked_layout("grad", grad);
  complete_layouts(Target::kW, pass.layouts, kernel_size, arguments);
  check_matches("grad", grad, input);
  pass.number = checked_number(input);
  Device device(input);
  auto [weight, sums] = pass.has_sums() ? device.convolve(pass) : pass.allocate(device);
  if (!pass.has_sums()) {
    Indices axes{0};
    for (Index a = 2; a < of_grad.rank(); ++a) axes.push_back(a);
    if (bias) torch::stable::sum_out(*sums, grad, axes);
    torch::stable::zero_(weight);
  }
  return {weight, bias ? *sums : device.allocate({{0}, {1}}, dtype_code(input))};
}

}  // namespace tpe
