#pragma once

#include "plan/number.h"

inline tpe::BFloat16 __ushort_as_bfloat16(uint16_t bits) { return {bits}; }
inline uint16_t __bfloat16_as_ushort(tpe::BFloat16 value) { return value.bits; }
inline float __bfloat162float(tpe::BFloat16 value) { return tpe::widen(value); }
inline tpe::BFloat16 __float2bfloat16_rn(float value) { return tpe::narrow<tpe::BFloat16>(value); }
