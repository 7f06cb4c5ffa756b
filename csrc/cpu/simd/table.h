// Compiles the kernels for the instruction set that the including file describes.
//
// The target is set by a pragma, after the shared headers, and not by a compiler flag: a flag would
// also apply to inline library functions, and the linker could hand those to baseline code.
#pragma once

#ifdef TPE_TARGET
#include <immintrin.h>
#endif

#include <array>
#include <utility>

#include "cpu/simd/kernels.h"

#define TPE_PRAGMA_TEXT(text) _Pragma(#text)
#define TPE_PRAGMA(text) TPE_PRAGMA_TEXT(text)
#if defined(TPE_TARGET) && defined(__clang__)
TPE_PRAGMA(clang attribute push(__attribute__((target(TPE_TARGET))), apply_to = function))
#elif defined(TPE_TARGET)
TPE_PRAGMA(GCC target(TPE_TARGET))
#endif

#include "cpu/simd/antialias.h"
#include "cpu/simd/conv/col2im.h"
#include "cpu/simd/conv/depthwise_pixels.h"
#include "cpu/simd/conv/depthwise_rows.h"
#include "cpu/simd/conv/dots.h"
#include "cpu/simd/conv/gemm.h"
#include "cpu/simd/conv/peaks.h"
#include "cpu/simd/conv/stage.h"
#include "cpu/simd/conv/winograd.h"
#include "cpu/simd/pad/copy.h"
#include "cpu/simd/pad/planes.h"
#include "cpu/simd/pad/sums.h"

#if defined(TPE_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

namespace tpe::cpu::TPE_ISA {

template <class T>
constexpr MathKernels<T> kMath{gemm<T>,      lanes<T>,        dots<T>,
                               winograd<T>,  col2im<T, true>, col2im<T, false>,
                               row_peaks<T>, column_peaks<T>, find_below<T>};

template <class S>
constexpr DtypeKernels kDtype{read<S, PixelCopy>,   write<S, PixelCopy>,   read<S, PlanarCopy>,
                              write<S, PlanarCopy>, all_finite<S>,         finish<S>,
                              depthwise_lines<S>,   pixel_strip<S, false>, pixel_strip<S, true>,
                              sum_boxes<S>,         sum_planes<S>};

const Kernels kKernels{TPE_VECTOR_BYTES,
                       TPE_REGISTERS,
                       move_pieces<false>,
                       move_pieces<true>,
                       copy_rows,
                       kMath<float>,
                       kMath<double>,
                       {kDtype<float>, kDtype<double>, kDtype<BFloat16>, kDtype<Float16>},
                       filter,
                       filter_and_snake};

}  // namespace tpe::cpu::TPE_ISA
