// What only a CUDA build of torch can say. The host stand-in has a twin of current.cpp.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <optional>

// The dispatch key of the kernels. The stand-in gives them the CPU's.
#ifndef TPE_CUDA_KEY
#define TPE_CUDA_KEY CUDA
#endif
#define TPE_LIBRARY_FOR(name, key, library) STABLE_TORCH_LIBRARY_IMPL(name, key, library)
#define TPE_CUDA_LIBRARY(name, library) TPE_LIBRARY_FOR(name, TPE_CUDA_KEY, library)

namespace tpe {

// Keeps a device current while it lives.
class CurrentStream {
 public:
  explicit CurrentStream(int32_t device);

  void* handle = nullptr;

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

}  // namespace tpe
