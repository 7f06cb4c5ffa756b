// The `Device` of the CUDA kernels. A `Stream` is made from a device index, keeps that device
// current while it lives, and has `void* handle() const`.
#pragma once

#include "bindings/cuda_fallback.h"
#include "bindings/ops/operators.h"
#include "cuda/kernels.h"

namespace tpe {

template <class Stream>
class CudaDevice final : cuda::Context {
 public:
  explicit CudaDevice(const Tensor& input) : input_(input), stream_(input.get_device_index()) {}

  Tensor allocate(const Layout& layout, int32_t dtype) {
    try {
      return tpe::allocate(input_, layout, dtype);
    } catch (const std::runtime_error&) {
      cuda::check_device();  // The stable ABI does not say why an allocation failed.
      // Programs that retry with a smaller batch look for the first four words.
      std::ostringstream message;
      message << "CUDA out of memory. Cannot allocate a tensor of shape " << layout.sizes
              << " and type " << torch::headeronly::toString(static_cast<ScalarType>(dtype));
      fail_out_of_memory(message.str());
    }
  }

  void pad(const PadPlan& plan, Index element_size, const Fill& fill, const void* plain,
           void* padded) {
    cuda::pad(*this, plan, element_size, fill, plain, padded);
  }
  void pad_adjoint(const PadPlan& plan, Number number, const void* padded, void* plain) {
    cuda::pad_adjoint(*this, plan, number, padded, plain);
  }
  Results convolve(const Pass& pass) {
    Results results = pass.allocate(*this);
    cuda::convolve(*this, pass.plan(), pass.data(results));
    return results;
  }

 private:
  void* stream() const override { return stream_.handle(); }

  // Freed when the call returns. Torch's allocator reuses it only for later work on this stream.
  void* workspace(Index bytes) override {
    workspaces_.push_back(allocate({{bytes}, {1}}, aoti_torch_dtype_uint8()));
    return workspaces_.back().mutable_data_ptr();
  }

  const Tensor& input_;
  Stream stream_;
  std::vector<Tensor> workspaces_;
};

// Behind the tests. It may change in any release.
template <class Library>
void define_force_cuda(Library& library) {
  library.def("force_cuda(int algorithm) -> int");
  library.impl("force_cuda", TORCH_BOX(&cuda::force));
}

}  // namespace tpe
