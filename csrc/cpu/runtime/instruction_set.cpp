#include "cpu/runtime/instruction_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <atomic>

namespace tpe::cpu {
namespace {

std::atomic<Index> forced{-1};

InstructionSet detect() {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kBaseline;
}

}  // namespace

InstructionSet best_instruction_set() {
  static const InstructionSet best = detect();
  return best;
}

InstructionSet instruction_set() {
  const Index code = forced.load(std::memory_order_relaxed);
  return code < 0 ? best_instruction_set() : static_cast<InstructionSet>(code);
}

void force_instruction_set(Index code) {
  check(code <= static_cast<Index>(best_instruction_set()), "this machine lacks instruction_set ",
        code);
  forced = code;
}

bool has_matrix_units() {
#ifdef __x86_64__
  static const bool found = [] {
    constexpr unsigned kFeatures = 7, kAmxBFloat16 = 1u << 22;
    unsigned a, b, c, d;
    return __get_cpuid_count(kFeatures, 0, &a, &b, &c, &d) && (d & kAmxBFloat16);
  }();
  return found;
#else
  return false;
#endif
}

const Kernels& kernels() {
#ifdef __x86_64__
  if (instruction_set() == InstructionSet::kAvx512) return avx512::kKernels;
  if (instruction_set() == InstructionSet::kAvx2) return avx2::kKernels;
#endif
  return baseline::kKernels;
}

}  // namespace tpe::cpu
