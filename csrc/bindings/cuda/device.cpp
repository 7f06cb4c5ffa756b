// Connects the CUDA kernels to torch's dispatcher and allocator.
#include "bindings/cuda/device.h"

#include "bindings/ops/operators.h"
#include "cuda/pad/pad.h"
#include "cuda/runtime/algorithms.h"
#include "select/select.h"

namespace tpe {

// The CPU library is loaded first, and holds the one copy.
select::Settings& select::settings() {
  static Settings& shared = []() -> Settings& {
    StableIValue stack[1];
    TORCH_ERROR_CODE_CHECK(
        torch_call_dispatcher("_torch_pad_ext::settings_address", "", stack, TORCH_ABI_VERSION));
    return *reinterpret_cast<Settings*>(torch::stable::detail::to<int64_t>(stack[0]));
  }();
  return shared;
}

void CudaKernels::check_can_run() const {
  const std::string& obstacle = abilities().obstacle;
  check(obstacle.empty(),
        "torch_pad_ext's CUDA kernels cannot run on cuda:", input_.get_device_index(), " (",
        obstacle,
        "). Its functions and layers use stock operators there, but a raw operator cannot.");
}

Tensor CudaKernels::allocate(const Layout& layout, int32_t dtype) {
  const auto [type, index] = device_of(input_);
  AtenTensorHandle handle;
  if (aoti_torch_empty_strided(layout.rank(), layout.sizes.data(), layout.strides.data(), dtype,
                               type, index, &handle) == TORCH_SUCCESS) {
    return Tensor(handle);
  }
  // The stable ABI does not say why an allocation failed.
  if (abilities().obstacle.empty()) cuda::check_device();
  // Programs that retry with a smaller batch look for the first four words.
  std::ostringstream message;
  message << "CUDA out of memory. Cannot allocate a tensor of shape " << layout.sizes
          << " and type " << torch::headeronly::toString(static_cast<ScalarType>(dtype));
  fail_out_of_memory(message.str());
}

void CudaKernels::pad(const PadPlan& plan, Index element_size, const Fill& fill, const void* plain,
                      void* padded) {
  check_can_run();
  cuda::pad(*this, {plan, element_size, fill, plain, padded});
}

void CudaKernels::pad_adjoint(const PadPlan& plan, Number number, const void* padded, void* plain) {
  check_can_run();
  cuda::pad_adjoint(*this, {plan, number, padded, plain});
}

void* CudaKernels::workspace(Index bytes) {
  workspaces_.push_back(allocate({{bytes}, {1}}, aoti_torch_dtype_uint8()));
  return workspaces_.back().mutable_data_ptr();
}

namespace {

// Why our kernels cannot run on a device, as characters. It is empty if they can.
Indices obstacle(int64_t device) {
  const CurrentStream current(device);
  const std::string& text = cuda::abilities(device).obstacle;
  return {text.begin(), text.end()};
}

// For tests: the names of those that have run since the last call, each followed by a space.
Indices algorithms_run() {
  Indices text;
  for (Index bits = cuda::algorithms_run.exchange(0); std::string_view name : cuda::kNames) {
    if (bits & 1) text.insert(text.end(), name.begin(), name.end()), text.push_back(' ');
    bits >>= 1;
  }
  return text;
}

// For tests that pretend to another GPU.
void forget() { select::forget(), cuda::forget_abilities(); }

}  // namespace

TPE_CUDA_LIBRARY(torch_pad_ext, library) { register_operators<Cuda>(library); }

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("cuda_obstacle(int device) -> int[]");
  library.def("cuda_algorithms_run() -> int[]");
  library.def("cuda_forget() -> ()");
  library.impl("cuda_obstacle", TORCH_BOX(&obstacle));
  library.impl("cuda_algorithms_run", TORCH_BOX(&algorithms_run));
  library.impl("cuda_forget", TORCH_BOX(&forget));
}

}  // namespace tpe
