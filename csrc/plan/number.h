// The number types that kernels compute on, and conversions of the two half types on the host.
#pragma once

#include <cstring>
#include <type_traits>

#include "plan/common.h"

namespace tpe {

enum class Number : int32_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type in which values stored as S are summed.
template <class S>
using Sum = std::conditional_t<std::is_same_v<S, double>, double, float>;

constexpr Index size_of(Number number) {
  return number == Number::kFloat64 ? 8 : number == Number::kFloat32 ? 4 : 2;
}

// Calls f with a value of the type that `number` names.
template <class F>
auto with_number(Number number, F&& f) {
  if (number == Number::kFloat32) return f(float{});
  if (number == Number::kFloat64) return f(double{});
  if (number == Number::kBFloat16) return f(BFloat16{});
  return f(Float16{});
}

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float widen(float v) { return v; }
inline double widen(double v) { return v; }
inline float widen(BFloat16 v) { return same_bits<float>(uint32_t{v.bits} << 16); }
inline float widen(Float16 v) {
  const uint32_t sign = uint32_t{v.bits & 0x8000u} << 16, rest = v.bits & 0x7fffu;
  const uint32_t magnitude = rest >= 0x7c00  ? rest << 13 | 0x7f800000
                             : rest >= 0x400 ? (rest << 13) + (112u << 23)
                                             : same_bits<uint32_t>(rest * 0x1p-24f);
  return same_bits<float>(sign | magnitude);
}

// A slope of 0 is ReLU, which turns -inf into 0 and not into NaN.
template <class T>
T leaky_relu(T v, T slope) {
  return slope != 1 && v < 0 ? (slope == 0 ? 0 : v * slope) : v;
}

// Rounds to nearest, ties to even.
template <class S>
S narrow(Sum<S> v) {
  if constexpr (std::is_floating_point_v<S>) {
    return v;
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    const uint32_t bits = same_bits<uint32_t>(v);
    return {static_cast<uint16_t>(v != v ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    const uint32_t bits = same_bits<uint32_t>(v), rest = bits & 0x7fffffff;
    uint32_t half;
    if (rest >= 143u << 23) {
      half = rest > 0x7f800000 ? 0x7e00 : 0x7c00;
    } else if (rest >= 113u << 23) {
      half = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    } else {  // The last bit of 0.5f is worth 2^-24, as is that of a subnormal half.
      half = same_bits<uint32_t>(same_bits<float>(rest) + 0.5f) - same_bits<uint32_t>(0.5f);
    }
    return {static_cast<uint16_t>((bits >> 16 & 0x8000) | half)};
  }
}

}  // namespace tpe
