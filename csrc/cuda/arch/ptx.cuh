// All the PTX of this library. It needs sm_80, so older architectures get a trap, which
// `Abilities::tensor_cores` keeps them from reaching. The host stand-in has a twin of this file.
//
// In the layouts below, a lane is 4 g + t, and a register holds 4 bytes of neighbouring values of
// k.
#pragma once

#include <cuda_runtime.h>

#include "plan/number.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TPE_PTX(...) __trap()
#else
#define TPE_PTX(...) asm volatile(__VA_ARGS__)
#endif

namespace tpe::cuda::arch {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes from global to shared memory.
__device__ inline void copy_async(uint4* to, const uint4* from) {
  TPE_PTX("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
          "l"(__cvta_generic_to_global(from)) : "memory");
}

// Waits for this thread's copies. Other threads see them after the next barrier.
__device__ inline void wait_for_copies() { TPE_PTX("cp.async.wait_all;" :: : "memory"); }

// A warp loads four matrices of 8 rows by 16 bytes from shared memory. Lane 8 i + r points at row r
// of matrix i. Each lane gets, in register i, the t-th 4 bytes of row g of matrix i.
__device__ inline void load_matrices(uint32_t (&to)[4], const uint4* row) {
  TPE_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]),
          "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)) : "memory");
}

// Rounds to 10 bits of fraction, with ties away from zero. The tensor cores would truncate.
__device__ inline uint32_t round_to_tf32(float value) {
  uint32_t bits = 0;
  TPE_PTX("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

#define TPE_MMA(shape, type)                                                               \
  TPE_PTX("mma.sync.aligned." shape ".row.col.f32." type "." type                          \
          ".f32 "                                                                          \
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]),  \
          "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), \
          "r"(b_low), "r"(b_high))

// A warp adds a[m, k] * b[n, k] to c[m, n], for 16 values of m, 8 of n and 32 bytes of k. S is
// float for TF32. With "low" for the t-th 4 bytes of k and "high" for those 16 bytes further:
//
//   a   row g low, row g + 8 low, row g high, row g + 8 high
//   b   row g low, row g high
//   c   [g, 2 t], [g, 2 t + 1], [g + 8, 2 t], [g + 8, 2 t + 1]
template <class S>
__device__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                             uint32_t b_high) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    TPE_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<S, Float16>) {
    TPE_MMA("m16n8k16", "f16");
  } else {
    TPE_MMA("m16n8k8", "tf32");
  }
}

#undef TPE_MMA
#undef TPE_PTX

}  // namespace tpe::cuda::arch
