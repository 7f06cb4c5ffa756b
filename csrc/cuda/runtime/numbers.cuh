// Packs of elements, and conversions to and from the type that sums are made in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "plan/number.h"

namespace tpe::cuda {

// Elements that move in accesses of up to 16 bytes.
template <class T, int kCount>
struct alignas(lesser(sizeof(T) * kCount, 16)) Pack {
  T at[kCount];
};

// Calls f with a value of a type that holds `size` bytes.
template <class F>
void with_unit(Index size, F&& f) {
  if (size == 1) return f(uint8_t{});
  if (size == 2) return f(uint16_t{});
  if (size == 4) return f(uint32_t{});
  if (size == 8) return f(uint64_t{});
  return f(uint4{});
}

template <class S>
__device__ Sum<S> to_sum(S value) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    return __bfloat162float(__ushort_as_bfloat16(value.bits));
  } else if constexpr (std::is_same_v<S, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else {
    return value;
  }
}

template <class S>
__device__ S from_sum(Sum<S> value) {
  if constexpr (std::is_same_v<S, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else if constexpr (std::is_same_v<S, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else {
    return value;
  }
}

// `with_number` for the kernels that have no float64 form.
template <class F>
void with_narrow_number(Number number, F&& f) {
  if (number == Number::kFloat32) return f(float{});
  if (number == Number::kBFloat16) return f(BFloat16{});
  return f(Float16{});
}

}  // namespace tpe::cuda
