// The ways back to stock PyTorch's kernels. None passes through a kernel that `enable` registers,
// and stock's errors pass through all of them unchanged.
#pragma once

#include <array>

#include "bindings/tensor.h"
#include "plan/boundary.h"

namespace tpe::stock {

// Some of stock's kernels hold sizes and steps in 32 bits.
constexpr Index kMaxExtent = Index{1} << 30;

// The arguments that `aten::convolution` and its backward operator end with.
struct Geometry {
  Indices stride, padding, dilation;
  bool transposed;
  Indices output_padding;
  Index groups;
};

using Mask = std::array<bool, 3>;
using Gradients = std::array<Tensor, 3>;

// False on a torch that lacks one of the functions behind those below. None may be called then.
bool is_reachable();

// These two serve every device.
Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                   const Geometry& geometry);
Gradients convolution_backward(const Tensor& grad, const Tensor& input, const Tensor& weight,
                               const std::optional<Indices>& bias_sizes, const Geometry& geometry,
                               Mask mask);

// The reflection or replication of a tensor on this library's device or, if `grad` is not null, its
// gradient.
Tensor pad(Mode mode, Index rank, const Tensor* grad, const Tensor& input, const Indices& padding);

// Whether `convolution` would run in oneDNN.
bool uses_onednn(const Tensor& input, const Tensor& weight, const Geometry& geometry);

// The setting of `torch.use_deterministic_algorithms`.
bool is_deterministic();

// "reflection_pad2d_backward", for example.
std::string pad_name(Mode mode, Index rank, bool backward);

// Python sees a UserWarning.
inline void warn(const std::string& message) {
  aoti_torch_warn(__func__, __FILE__, __LINE__, message.c_str());
}

}  // namespace tpe::stock
