// The twin of csrc/cuda/arch/ptx.cuh, which it hides. Memory is touched here, where the sanitizers
// see it, and instructions.cpp does what a warp does together.
#pragma once

#include <cuda_runtime.h>

#include <cstring>

#include "instructions.h"

namespace tpe::cuda::arch {

// The destination is undefined from now until the wait, so it holds NaNs meanwhile.
inline void copy_async(uint4* to, const uint4* from) {
  check_shared(to, true), check_shared(from, false);
  const uint4 value = *from;
  *to = {~0u, ~0u, ~0u, ~0u};
  defer_store(to, value);
}

inline void wait_for_copies() { finish_stores(); }

inline void load_matrices(uint32_t (&to)[4], const uint4* row, int line = __builtin_LINE()) {
  check_shared(row, true);
  // The GEMM makes a NaN sum again, which would hide that it came from such a row.
  if ((row->x & row->y & row->z & row->w) == ~0u) stop("ldmatrix read a row that is not written");
  host::Ldmatrix lane{*row};
  run_in_warp(host::ldmatrix_x4, &lane, line);
  std::memcpy(to, lane.registers, sizeof to);
}

inline uint32_t round_to_tf32(float value) { return host::cvt_rna_tf32(value); }

template <class S>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high,
                  int line = __builtin_LINE()) {
  host::Mma lane{{a[0], a[1], a[2], a[3]}, {b_low, b_high}, c};
  run_in_warp(std::is_same_v<S, BFloat16>  ? host::mma_m16n8k16_bf16
              : std::is_same_v<S, Float16> ? host::mma_m16n8k16_f16
                                           : host::mma_m16n8k8_tf32,
              &lane, line);
}

}  // namespace tpe::cuda::arch
