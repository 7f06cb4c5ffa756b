// This library has a CUDA runtime of its own, so none of its errors is left for torch to find.
#pragma once

#include <cuda_runtime.h>

#include "plan/common.h"

namespace tpe::cuda {

inline void check_status(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) {
    fail("CUDA error: ", cudaGetErrorString(status), ", as torch_pad_ext was ", doing);
  }
}

}  // namespace tpe::cuda
