// Makes a pass with stock's kernel, on any device: our pad if the layer needs one, then one call.
#pragma once

#include "bindings/ops/pads.h"
#include "bindings/ops/pass.h"
#include "bindings/stock/stock.h"

namespace tpe {

struct StockLayer {
  // The shape that stock sees, for a layer's input of this one.
  Indices padded(Indices sizes) const;

  Indices widths, modes;  // Of the pad. There is none if `widths` is empty.
  stock::Geometry geometry;
  Indices crop;  // The widths that are cut from stock's output, if any.
};

// Empty unless stock can express the layer so. With `is_lavish` it may cost further copies: a pad
// before a transposed layer, a crop after it, or a pad as wide as a dilated kernel.
std::optional<StockLayer> as_stock_layer(const ConvLayouts& layouts, const ConvArguments& arguments,
                                         bool is_lavish = false);

// The strides that a fresh tensor has in the layout that stock sees in this one. Its kernels
// misread some others, even on an axis of size 1.
inline Layout usual_layout(const Layout& layout) {
  return dense_layout(layout.sizes, is_channels_last(layout));
}

template <class Device>
Tensor copy_with_layout(const Tensor& tensor, const Layout& layout) {
  Tensor copy = Device(tensor).allocate(layout, dtype_code(tensor));
  return torch::stable::copy_(copy, tensor);
}

// The tensor itself, a view or a copy, with exactly these strides.
template <class Device>
Tensor with_layout(const Tensor& tensor, const Layout& layout) {
  const Layout given = layout_of(tensor);
  if (given.strides == layout.strides) return tensor;
  if (!has_strides_of(given, layout)) return copy_with_layout<Device>(tensor, layout);
  return view_of(tensor, layout);
}

// The result has the layout that the pass asks for. `source` takes the place of its first tensor.
template <class Device>
Results run_in_stock(const Pass& pass, const StockLayer& layer, const Tensor& source) {
  const auto usual = [](const Tensor& tensor) {
    return with_layout<Device>(tensor, usual_layout(layout_of(tensor)));
  };
  const bool pads = !layer.widths.empty();
  const Layout& layout = pass.layouts[pass.target];
  // With a sign of -1 it crops stock's output, and with 1 it gives a gradient that output's shape.
  const auto resized = [&](const Tensor& tensor, Index sign) {
    Indices widths = layer.crop;
    for (Index& width : widths) width *= sign;
    if (widths.empty()) return tensor;
    return pad<Device>(tensor, widths, Indices(widths.size() / 2), 0, 0, std::nullopt);
  };
  const Tensor second = usual(pass.target == Target::kW ? resized(*pass.second, 1) : *pass.second);
  // Of the tensor whose gradient it makes, stock's backward operator reads only the layout.
  const auto blank = [&](const Indices& sizes) {
    return Device(source).allocate(dense_layout(sizes, is_channels_last(layout)),
                                   dtype_code(source));
  };
  if (pass.target == pass.arguments.input()) {
    const Tensor found =
        stock::convolution_backward(usual(resized(source, 1)), blank(layer.padded(layout.sizes)),
                                    second, {}, layer.geometry, {1, 0, 0})[0];
    return {with_layout<Device>(
        pads ? pad_adjoint<Device>(found, layer.widths, layer.modes) : found, layout)};
  }
  const Tensor input =
      pads ? pad<Device>(source, layer.widths, layer.modes, 0, 0, std::nullopt) : usual(source);
  if (pass.target != Target::kW)
    return {with_layout<Device>(
        resized(stock::convolution(input, second, pass.bias, layer.geometry), -1), layout)};
  const stock::Gradients found =
      stock::convolution_backward(second, input, blank(layout.sizes), Indices{second.size(1)},
                                  layer.geometry, {0, 1, pass.sums_bias});
  return {with_layout<Device>(found[1], layout),
          pass.sums_bias ? std::optional(found[2]) : std::nullopt};
}

}  // namespace tpe
