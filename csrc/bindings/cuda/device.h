// A GPU as a `Device` of bindings/ops/operators.h.
#pragma once

#include "bindings/cuda/current.h"
#include "bindings/ops/convolutions.h"
#include "cuda/runtime/context.h"
#include "cuda/runtime/device.h"

namespace tpe {

// The memory and the stream of one call, and the pad kernels.
class CudaKernels : public cuda::Context {
 public:
  explicit CudaKernels(const Tensor& input) : input_(input), stream_(input.get_device_index()) {}

  const cuda::Abilities& abilities() const { return cuda::abilities(input_.get_device_index()); }
  // Throws unless our kernels can run here.
  void check_can_run() const;

  Tensor allocate(const Layout& layout, int32_t dtype);
  void pad(const PadPlan& plan, Index element_size, const Fill& fill, const void* plain,
           void* padded);
  void pad_adjoint(const PadPlan& plan, Number number, const void* padded, void* plain);

  void* stream() const override { return stream_.handle; }
  // Freed when the call returns. Torch's allocator reuses it only for later work on this stream.
  void* workspace(Index bytes) override;

 private:
  const Tensor& input_;
  CurrentStream stream_;
  std::vector<Tensor> workspaces_;
};

// Its calls go through the selector.
struct Cuda : CudaKernels {
  using CudaKernels::CudaKernels;
  static Results convolve(const Pass& pass);
};

template <>
Tensor pad<Cuda>(const Tensor& input, const Indices& widths, const Indices& modes, double real,
                 double imag, std::optional<int64_t> exact);

// Python sees this as torch.OutOfMemoryError.
[[noreturn]] void fail_out_of_memory(const std::string& message);

}  // namespace tpe
