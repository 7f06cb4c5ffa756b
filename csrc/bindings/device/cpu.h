// The CPU as a `Device` of bindings/ops/operators.h.
#pragma once

#include "bindings/ops/convolutions.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/fusion.h"
#include "cpu/pad/pad.h"
#include "cpu/runtime/platform.h"
#include "cpu/runtime/scratch.h"

namespace tpe {

// What a frozen layer adds to its forward pass.
struct Fused {
  cpu::Packed packed;
  double input_slope = 1;
  cpu::Epilogue epilogue;
};

struct Cpu {
  explicit Cpu(const Tensor& input) : input(input) {}

  Tensor allocate(const Layout& layout, int32_t dtype) {
    Tensor tensor = tpe::allocate(input, layout, dtype);
    platform::prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
    return tensor;
  }

  static constexpr auto pad = cpu::pad;
  static constexpr auto pad_adjoint = cpu::pad_adjoint;
  static Results convolve(const Pass& pass, const Fused& fused = {});

  const Tensor& input;
};

}  // namespace tpe
