// The PTX instructions, under their own names. One that a warp runs together takes the operands of
// its 32 lanes.
#pragma once

#include <cuda_runtime.h>

#include "plan/number.h"

namespace host {

struct Ldmatrix {
  uint4 row;  // What this lane's address points at.
  uint32_t registers[4];
};

struct Mma {
  uint32_t a[4], b[2];
  float* c;
};

void ldmatrix_x4(void* const* lanes);
void mma_m16n8k16_f16(void* const* lanes);
void mma_m16n8k16_bf16(void* const* lanes);
void mma_m16n8k8_tf32(void* const* lanes);
uint32_t cvt_rna_tf32(float value);

}  // namespace host
