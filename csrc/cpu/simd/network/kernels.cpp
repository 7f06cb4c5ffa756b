#include "cpu/simd/network/kernels.h"

#include "cpu/runtime/instruction_set.h"

namespace tpe::cpu {

const NetworkKernels& network_kernels(Number number) {
  const int place = static_cast<int>(number);
#ifdef __x86_64__
  if (instruction_set() == InstructionSet::kAvx512) return avx512::kNetwork[place];
  if (instruction_set() == InstructionSet::kAvx2) return avx2::kNetwork[place];
#endif
  return baseline::kNetwork[place];
}

}  // namespace tpe::cpu
