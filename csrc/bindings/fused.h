// What the other bindings need to know of a packed weight.
#pragma once

#include "bindings/tensor.h"
#include "cpu/conv/conv.h"

namespace tpe {

cpu::Packed packed_bytes(const std::optional<Tensor>& packed, const Tensor& input);

}  // namespace tpe
