// Compiles these kernels for one instruction set, in the way of cpu/simd/table.h. They are apart
// from the convolutions' because those take a minute to compile.
#pragma once

#ifdef TPE_TARGET
#include <immintrin.h>
#endif

#include <utility>

#include "cpu/simd/network/kernels.h"

#define TPE_AS_PRAGMA(text) _Pragma(#text)
#define TPE_EXPANDED_PRAGMA(text) TPE_AS_PRAGMA(text)
#if defined(TPE_TARGET) && defined(__clang__)
TPE_EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TPE_TARGET))), apply_to = function))
#include "cpu/simd/network/between.h"
#pragma clang attribute pop
#else
#ifdef TPE_TARGET
TPE_EXPANDED_PRAGMA(GCC target(TPE_TARGET))
#endif
#include "cpu/simd/network/between.h"
#endif

namespace tpe::cpu::TPE_ISA {

template <class S>
constexpr NetworkKernels kBetween{fold_norm<Sum<S>>, moments<S>, normalize<S>, max_pool<S>};

const NetworkKernels kNetwork[4]{kBetween<float>, kBetween<double>, kBetween<BFloat16>,
                                 kBetween<Float16>};

}  // namespace tpe::cpu::TPE_ISA
