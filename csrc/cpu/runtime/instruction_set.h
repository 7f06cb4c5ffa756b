// Picks the kernels of the best instruction set that the processor has.
#pragma once

#include "cpu/simd/kernels.h"

namespace tpe::cpu {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

InstructionSet best_instruction_set();
InstructionSet instruction_set();
void force_instruction_set(Index code);  // For tests; -1 restores the best.
const Kernels& kernels();

// AMX and AVX512-BF16, which stock uses and our kernels do not.
enum class BFloat16Units { kNone, kMatrices, kDotProducts };
BFloat16Units bfloat16_units();
void force_bfloat16_units(Index code);  // For tests; -1 restores the processor's own.

// Whether the estimates were fitted on processors like this one, which are AMD's with AVX2 or more.
bool is_fitted_processor();

template <class T>
const MathKernels<T>& math_kernels() {
  if constexpr (std::is_same_v<T, float>) {
    return kernels().float32;
  } else {
    return kernels().float64;
  }
}

inline const DtypeKernels& dtype_kernels(Number number) {
  return kernels().dtype_kernels[static_cast<int>(number)];
}

// The size of the type that sums are made in, and how many of them a vector holds.
constexpr Index sum_size(Number number) { return greater(size_of(number), 4); }
inline Index lanes_of(Number number) { return kernels().vector_bytes / sum_size(number); }

}  // namespace tpe::cpu
