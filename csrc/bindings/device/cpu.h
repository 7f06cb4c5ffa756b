// The CPU as a `Device` of bindings/ops/operators.h.
#pragma once

#include "bindings/ops/convolutions.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/fusion.h"
#include "cpu/pad/pad.h"
#include "cpu/runtime/platform.h"
#include "cpu/runtime/scratch.h"

namespace tpe {

struct Cpu {
  explicit Cpu(const Tensor& input) : input(input) {}

  Tensor allocate(const Layout& layout, int32_t dtype) {
    Tensor tensor = tpe::allocate(input, layout, dtype);
    platform::prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
    return tensor;
  }

  static constexpr auto pad = cpu::pad;
  static constexpr auto pad_adjoint = cpu::pad_adjoint;
  void convolve(const WeightCall& call);
  Tensor convolve(const ConvCall& call, cpu::Packed packed = {}, double input_slope = 1,
                  const cpu::Epilogue& epilogue = {});

  const Tensor& input;
};

inline Tensor copy_with_layout(const Tensor& tensor, const Layout& layout) {
  Tensor copy = Cpu(tensor).allocate(layout, dtype_code(tensor));
  return torch::stable::copy_(copy, tensor);
}

// A fresh tensor with exactly these strides, on its axes of size 1 too.
inline Tensor with_layout(const Tensor& fresh, const Layout& layout) {
  const Layout given = layout_of(fresh);
  if (given.strides == layout.strides) return fresh;
  if (!has_strides_of(given, layout)) return copy_with_layout(fresh, layout);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
      fresh.get(), layout.rank(), layout.sizes.data(), layout.strides.data(), 0, &handle));
  return Tensor(handle);
}

}  // namespace tpe
