// The activations of activation.h on vectors. Each gives what its formula does at NaN and infinity.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

// A slope of 0 is ReLU, which turns -inf into 0 and not into NaN. Both keep a NaN.
template <class T>
TPE_INLINE Vec<T> leaky_relu(Vec<T> v, T slope) {
  const Bits<T> kept = Bits<T>{} - (slope != 0);
  return v < 0 ? (Vec<T>)((Bits<T>)(v * slope) & kept) : v;
}

template <class T>
TPE_INLINE Vec<T> clamped(Vec<T> v, T low, T high) {
  Vec<T> least = splat(low), most = splat(high);
  // Compilers pick one instruction for a bound only if they do not know its value.
  keep_in_register(least), keep_in_register(most);
  v = least > v ? least : v;
  return most < v ? most : v;
}

constexpr float kOctavesInE = 1.44269504f;

// For exponents from -126 to 128.
TPE_INLINE Vec<float> two_to(Vec<float> exponent) {
  const Vec<float> r = fraction_of(exponent);
  // A minimax polynomial on [0, 1].
  const Vec<float> series = ((1.86713052e-3f * r + 9.01702885e-3f) * r + 5.57999127e-2f) * r;
  return scaled(((series + 0.240164444f) * r + 0.693151295f) * r + 1, exponent);
}

// For use beside 1: it does not go below 1e-26, and its error grows with the distance from 1.
TPE_INLINE Vec<float> exponential(Vec<float> x) {
  return two_to(clamped<float>(x * kOctavesInE, -86, 128));
}

// It stops growing at x = 40.
TPE_INLINE Vec<float> exponential_minus_one(Vec<float> x) {
  x = clamped<float>(x, -40, 40);
  const Vec<int32_t> biased = __builtin_convertvector(x * kOctavesInE + 127.5f, Vec<int32_t>);
  const Vec<float> n = __builtin_convertvector(biased, Vec<float>) - 127;
  // The first part of log(2) has nine bits, so its product is exact without FMA too.
  const Vec<float> r = x - n * (355.0f / 512) + n * 2.12194440e-4f;
  // A minimax polynomial for (exp(r) - 1 - r) / r^2.
  const Vec<float> series =
      (((1.3946461e-3f * r + 8.3665939e-3f) * r + 4.1666282e-2f) * r + 0.16666543f) * r + 0.5f;
  const Vec<float> power = (Vec<float>)((Bits<float>)biased << 23);
  return power * (r + r * r * series) + (power - 1);
}

// The share of a standard normal distribution below x.
TPE_INLINE Vec<float> normal_share(Vec<float> x) {
  const Vec<float> t = (Vec<float>)((Bits<float>)x & 0x7fffffff);
  // A minimax polynomial for the binary logarithm of the tail beyond t, up to 6, where that is
  // 1e-9.
  Vec<float> series = (6.11775173e-06f * t - 3.24664682e-05f) * t - 0.000494744299f;
  series = ((series * t + 0.00750832458f) * t - 0.0527847077f) * t - 0.459120298f;
  series = (series * t - 1.15111496f) * t - 0.999999822f;
  const Vec<float> tail = t < 6 ? two_to(series) : Vec<float>{};
  return x > 0 ? 1 - tail : tail;
}

// Up to here an angle holds fewer than 2^13 half turns, which `sine_squared` removes exactly.
constexpr float kLargestAngle = 16384;

// For angles from 0 to kLargestAngle. The square has period pi, so no sign has to be tracked.
TPE_INLINE Vec<float> sine_squared(Vec<float> angle) {
  // Truncation, unlike adding a large number, does not depend on the rounding mode.
  const Vec<float> half_turns = __builtin_convertvector(
      __builtin_convertvector(angle * 0.318309886f + 0.5f, Vec<int32_t>), Vec<float>);
  // The first two parts of pi have at most 11 bits, so their products are exact without FMA too.
  Vec<float> r = angle - half_turns * (201.0f / (1 << 6));
  r -= half_turns * (2029.0f / (1 << 21));
  r -= half_turns * 1.50995799e-7f;
  // A minimax polynomial for the sine on [-pi/2, pi/2].
  const Vec<float> r2 = r * r;
  const Vec<float> series =
      ((2.6000548e-6f * r2 - 1.9806615e-4f) * r2 + 8.3330173e-3f) * r2 - 0.16666657f;
  const Vec<float> sine = r + r * r2 * series;
  return sine * sine;
}

__attribute__((noinline, cold)) inline Vec<float> with_large_angles(Vec<float> square,
                                                                    Vec<float> angle) {
  for (int i = 0; i < kLanes<float>; ++i) {
    if (angle[i] <= kLargestAngle) continue;
    const float sine = __builtin_sinf(angle[i]);
    square[i] = sine * sine;
  }
  return square;
}

TPE_INLINE Vec<float> snake(Vec<float> x, Vec<float> alpha, Vec<float> inv_beta) {
  const Vec<int32_t> magnitude = (Vec<int32_t>)(x * alpha) & 0x7fffffff;
  Vec<float> square = sine_squared((Vec<float>)magnitude);
  // As integers, infinity and NaN are larger than any number.
  if (lane_bits<float>((Bits<float>)(magnitude > (Vec<int32_t>)splat(kLargestAngle))))
    square = with_large_angles(square, (Vec<float>)magnitude);
  return x + inv_beta * square;
}

// Float64 is for checking more than for speed, and takes the C library's functions.
TPE_INLINE Vec<double> exponential(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_exp(x[i]);
  return x;
}

TPE_INLINE Vec<double> exponential_minus_one(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_expm1(x[i] > 40 ? 40 : x[i]);
  return x;
}

TPE_INLINE Vec<double> normal_share(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = __builtin_erfc(x[i] * -0.7071067811865476) / 2;
  return x;
}

TPE_INLINE Vec<double> snake(Vec<double> x, Vec<double> alpha, Vec<double> inv_beta) {
  Vec<double> sine{};
  for (int i = 0; i < kLanes<double>; ++i) sine[i] = __builtin_sin(alpha[i] * x[i]);
  return x + inv_beta * (sine * sine);
}

// Any but the snake. With a `kind` that is known when compiling, only its own case is left.
template <class T>
TPE_INLINE Vec<T> activate(Activation::Kind kind, Vec<T> v, T first, T second) {
  switch (kind) {
    case Activation::kClamp:
      return clamped<T>(v, first, second);
    case Activation::kHardSwish:
      return v * clamped<T>(v + 3, 0, 6) * static_cast<T>(1.0 / 6);
    case Activation::kHardSigmoid:
      return clamped<T>(v + 3, 0, 6) * static_cast<T>(1.0 / 6);
    case Activation::kSilu:
      return v / (1 + exponential(-v));
    case Activation::kGelu:
      return v * normal_share(v);
    case Activation::kTanhGelu: {
      constexpr T kLinear = -1.5957691216057308, kCubic = -1.5957691216057308 * 0.044715;
      return v / (1 + exponential(v * (kLinear + kCubic * v * v)));
    }
    case Activation::kSigmoid:
      return 1 / (1 + exponential(-v));
    case Activation::kTanh: {
      const Vec<T> grown = exponential_minus_one(v + v);
      return grown / (grown + 2);
    }
    case Activation::kElu:
      return v > 0 ? v : first * exponential_minus_one(v);
    default:
      return leaky_relu<T>(v, first);
  }
}

}  // namespace tpe::cpu::TPE_ISA
