#include "cpu/runtime/instruction_set.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <atomic>

namespace tpe::cpu {
namespace {

std::atomic<Index> forced{-1}, forced_units{-1};

// The processor is asked directly, since not every toolchain sets `__builtin_cpu_supports` up.
InstructionSet detect() {
#ifdef __x86_64__
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) ||
      !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) {
    return InstructionSet::kBaseline;
  }
  // The system must also save the registers when it switches threads.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (has(saved, kAvx512Registers) &&
      has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    return InstructionSet::kAvx512;
  }
  if (has(saved, kAvxRegisters)) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

BFloat16Units detect_bfloat16_units() {
#ifdef __x86_64__
  constexpr unsigned kAmxBFloat16 = 1u << 22, kAvx512BFloat16 = 1u << 5;
  unsigned a, b, c, d;
  if (detect() != InstructionSet::kAvx512) return BFloat16Units::kNone;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kAmxBFloat16))
    return BFloat16Units::kMatrices;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & kAvx512BFloat16))
    return BFloat16Units::kDotProducts;
#endif
  return BFloat16Units::kNone;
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

BFloat16Units bfloat16_units() {
  static const BFloat16Units found = detect_bfloat16_units();
  const Index code = forced_units.load(std::memory_order_relaxed);
  return code < 0 ? found : static_cast<BFloat16Units>(code);
}

void force_bfloat16_units(Index code) {
  check(code <= static_cast<Index>(BFloat16Units::kDotProducts), "there are no units ", code);
  forced_units = code;
}

bool is_fitted_processor() {
#ifdef __x86_64__
  static const bool is_amd = [] {
    unsigned a, vendor, c, d;
    return __get_cpuid(0, &a, &vendor, &c, &d) && vendor == signature_AMD_ebx;
  }();
  return is_amd && instruction_set() != InstructionSet::kBaseline;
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
