// Launches and shared memory. The larger kernels name, in their launch bounds, how many blocks must
// be resident. That sets their share of the 65,536 registers; without it ptxas may spill for the
// sake of one more block.
#pragma once

#include <cuda_runtime.h>

#include "cuda/runtime/context.h"
#include "cuda/runtime/index.h"
#include "cuda/runtime/status.h"

namespace tpe::cuda {

// Only `splits`, which a plan keeps small, is on a grid axis that is limited to 65,535.
struct Grid {
  Index blocks;
  Index splits = 1;
  size_t shared_bytes = 0;
};

inline Grid threads_for(Index count) { return {ceil_div(count, kThreads)}; }

template <class... Parameters, class... Arguments>
void launch(Context& context, void (*kernel)(Parameters...), const Grid& grid,
            const Arguments&... arguments) {
  check(grid.blocks <= INT32_MAX, "the output is too large: it needs ", grid.blocks, " blocks");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.splits));
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream());
  if (grid.shared_bytes > kUsualSharedBytes) {
    // Every launch asks for the same amount, so that threads cannot lower each other's.
    check_status(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes),
        "reserving shared memory");
  }
  check_status(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

template <class I>
__device__ I thread_index() {
  return static_cast<I>(blockIdx.x) * kThreads + static_cast<I>(threadIdx.x);
}

extern __shared__ __align__(16) unsigned char shared_bytes[];

// The block's shared memory, from `offset` bytes on. The launch must size it.
template <class T>
__device__ T* shared(int offset = 0) {
  return reinterpret_cast<T*>(shared_bytes + offset);
}

}  // namespace tpe::cuda
