// A stand-in for the part of CUDA that csrc/cuda uses, so that a host compiler can build those
// files unchanged. runtime.cpp runs the blocks.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <string>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::max;
using std::min;

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

extern dim3 threadIdx, blockIdx, gridDim;

// `line` tells barriers apart: all threads of a block must wait at the same one.
int __syncthreads_or(int predicate, int line = __builtin_LINE());
inline void __syncthreads(int line = __builtin_LINE()) { __syncthreads_or(0, line); }

// For the twins of the PTX instructions. `run_in_warp` returns once all 32 lanes have come to the
// same line, and `instruction` has run on their operands.
void run_in_warp(void (*instruction)(void* const* lanes), void* operands, int line);
void defer_store(uint4* to, const uint4& value);
void finish_stores();
[[noreturn]] void stop(const std::string& message);
// Aborts unless the pointer is in shared memory, or unless it is not.
void check_shared(const void* pointer, bool is_shared);

inline float __fdividef(float x, float y) { return x / y; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) >> (shift & 31);
}

using cudaStream_t = void*;
enum cudaError_t : int {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
};

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);

enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);

// An event counts the launches so far, from which the tests' own clock is read.
using cudaEvent_t = struct Launches*;
cudaError_t cudaEventCreate(cudaEvent_t* event);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);

struct cudaFuncAttributes {
  int ptxVersion;
};
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)());

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
cudaError_t allow_shared_bytes(void* kernel, int bytes);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return allow_shared_bytes(reinterpret_cast<void*>(kernel), bytes);
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "too many bytes of kernel parameters");
  return run_grid(*config, reinterpret_cast<void*>(kernel), [&] { kernel(arguments...); });
}
