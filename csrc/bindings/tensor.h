// The part of LibTorch's stable ABI that the bindings use.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "cpu/runtime/platform.h"
#include "plan/layout.h"
#include "plan/number.h"

// Every kernel is registered through `for_torch`. Torch's own macro is replaced so that none can
// be left out, which only Windows would show.
#undef TORCH_BOX
#define TORCH_BOX(function)                               \
  &tpe::platform::for_torch<torch::stable::detail::boxer< \
      std::remove_pointer_t<decltype(function)>, (function)>::boxed_fn>

namespace tpe {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Complex bfloat16 came with torch 2.14, and a library built on older headers must take it too.
constexpr auto kBComplex32 = static_cast<ScalarType>(46);

inline Layout layout_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  return {{sizes.begin(), sizes.end()}, {strides.begin(), strides.end()}};
}

// Read directly, since `Tensor::scalar_type` refuses dtypes newer than the ABI target.
inline int32_t dtype_code(const Tensor& tensor) {
  int32_t code;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  return code;
}

inline ScalarType dtype_of(const Tensor& tensor) {
  return static_cast<ScalarType>(dtype_code(tensor));
}

inline const char* dtype_name(const Tensor& tensor) {
  const ScalarType dtype = dtype_of(tensor);
  return dtype == kBComplex32 ? "BComplex32" : torch::headeronly::toString(dtype);
}

inline std::optional<Number> number_of(ScalarType dtype) {
  if (dtype == ScalarType::Float) return Number::kFloat32;
  if (dtype == ScalarType::Double) return Number::kFloat64;
  if (dtype == ScalarType::BFloat16) return Number::kBFloat16;
  if (dtype == ScalarType::Half) return Number::kFloat16;
  return std::nullopt;
}

inline std::pair<int32_t, int32_t> device_of(const Tensor& tensor) {
  int32_t type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return {type, tensor.get_device_index()};
}

inline void check_matches(const char* name, const Tensor& tensor, const Tensor& input) {
  check(dtype_code(tensor) == dtype_code(input), name, " must have input's type ",
        dtype_name(input), ", got ", dtype_name(tensor));
  const auto device = device_of(tensor);
  check(device == device_of(input), name, " must be on input's device, got device type ",
        device.first, " with index ", device.second);
}

inline Number checked_number(const Tensor& input) {
  const std::optional<Number> number = number_of(dtype_of(input));
  check(number.has_value(), "input must be float32, float64, bfloat16 or float16, got ",
        dtype_name(input));
  return *number;
}

// The layout of an argument. Its storage may have been resized since, as FSDP does to free it.
inline Layout checked_layout(const char* name, const Tensor& tensor) {
  Layout layout = layout_of(tensor);
  if (layout.empty()) return layout;
  double last = tensor.storage_offset();
  for (Index a = 0; a < layout.rank(); ++a) last += (layout.sizes[a] - 1.0) * layout.strides[a];
  Index bytes;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  check((last + 1) * tensor.element_size() <= bytes, name, " of shape ", layout.sizes,
        " does not fit its storage of ", bytes, " bytes, which may have been freed or resized");
  return layout;
}

// An uninitialised tensor on the device of `like`.
inline Tensor allocate(const Tensor& like, const Layout& layout, int32_t dtype) {
  const auto [type, index] = device_of(like);
  AtenTensorHandle handle;
  check(aoti_torch_empty_strided(layout.rank(), layout.sizes.data(), layout.strides.data(), dtype,
                                 type, index, &handle) == TORCH_SUCCESS,
        "out of memory: cannot allocate a tensor of shape ", layout.sizes);
  return Tensor(handle);
}

// `offset` counts elements from where `tensor` starts.
inline Tensor view_of(const Tensor& tensor, const Layout& layout, Index offset = 0) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
      tensor.get(), layout.rank(), layout.sizes.data(), layout.strides.data(), offset, &handle));
  return Tensor(handle);
}

// For kernels that take all their pointers in one struct. Asking for a mutable pointer would make
// a copy-on-write tensor copy itself.
inline void* readable(const Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

}  // namespace tpe
