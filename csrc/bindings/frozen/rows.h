// Checks the norm and the activation that `fused_conv` is given, on any device.
#pragma once

#include "bindings/tensor.h"
#include "cpu/network/rows.h"

namespace tpe {

inline cpu::Activation checked_activation(Index kind, double first, double second) {
  check(kind >= 0 && kind < cpu::Activation::kSnake,
        "activation must be one that takes no tensor, got ", kind);
  return {static_cast<cpu::Activation::Kind>(kind), first, second};
}

inline cpu::Rows checked_norm(const Tensor& input, Index channels,
                              const std::optional<Tensor>& scale,
                              const std::optional<Tensor>& shift, const std::optional<Tensor>& mean,
                              const std::optional<Tensor>& variance, double eps) {
  const auto row = [&](const char* name, const std::optional<Tensor>& tensor) -> cpu::Row {
    if (!tensor) return {};
    const Layout layout = checked_layout(name, *tensor);
    check(layout.sizes == Indices{channels}, name, " must have shape [", channels, "], got shape ",
          layout.sizes);
    const std::optional<Number> number = number_of(dtype_of(*tensor));
    check(device_of(*tensor) == device_of(input) && number, name,
          " must be a floating-point tensor on input's device, got type ", dtype_name(*tensor));
    return {tensor->const_data_ptr(), *number, layout.strides[0]};
  };
  return {row("scale", scale), row("shift", shift), row("mean", mean), row("variance", variance),
          eps};
}

}  // namespace tpe
