#pragma once

#include "plan/number.h"

inline tpe::Float16 __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(tpe::Float16 value) { return value.bits; }
inline float __half2float(tpe::Float16 value) { return tpe::widen(value); }
inline tpe::Float16 __float2half_rn(float value) { return tpe::narrow<tpe::Float16>(value); }
