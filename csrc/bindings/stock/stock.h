// The ways back to stock PyTorch's kernels. None passes through a kernel that `enable` registers.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "bindings/tensor.h"

namespace tpe::stock {

// The arguments that `aten::convolution` and its backward operator end with.
struct Geometry {
  Indices stride, padding, dilation;
  bool transposed;
  Indices output_padding;
  Index groups;
};

using Mask = std::array<int32_t, 3>;
using Gradients = std::array<Tensor, 3>;

// The quick way, for valid arguments. The C interface logs an error and drops it, so these then
// return nothing.
std::optional<Tensor> convolution(const Tensor& input, const Tensor& weight,
                                  const std::optional<Tensor>& bias, const Geometry& geometry);
std::optional<Gradients> convolution_backward(const Tensor& grad, const Tensor& input,
                                              const Tensor& weight,
                                              const std::optional<Indices>& bias_sizes,
                                              const Geometry& geometry, const Mask& mask);

// Calls the operator `_torch_pad_ext::NAME` of _rewrite/enable.py, and raises the error that it
// noted, if any. The results replace the arguments on `stack`.
void call_python(const std::string& name, StableIValue* stack, size_t results);
// `type` is a place in that file's list of error types.
void note_error(int64_t type, const Indices& message);

// The slow way, for any arguments: it raises stock's own errors.
template <class... Arguments>
void call_with_errors(const char* name, StableIValue* results, size_t count,
                      const Arguments&... arguments) {
  StableIValue stack[] = {torch::stable::detail::from(arguments)...};
  call_python(std::string("stock_") + name, stack, count);
  std::copy_n(stack, count, results);
}

// Holds Python's interpreter lock, if the process has an interpreter.
class PythonLock {
 public:
  PythonLock();
  PythonLock(const PythonLock&) = delete;
  ~PythonLock();

 private:
  int state_ = 0;
};

}  // namespace tpe::stock
