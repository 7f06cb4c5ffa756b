// The filters of the anti-aliased activation, and the snake that follows the first of them.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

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

struct Unchanged {
  TPE_INLINE Vec<float> operator()(Vec<float> y) const { return y; }
};

// Unless it is `kCareful`, it is wrong in the lanes that it marks in `beyond`.
template <bool kCareful>
struct Snake {
  Vec<float> alpha, inv_beta;
  Vec<int32_t> beyond;

  TPE_INLINE Vec<float> operator()(Vec<float> y) {
    const Vec<int32_t> magnitude = (Vec<int32_t>)(y * alpha) & 0x7fffffff;
    const Vec<float> angle = (Vec<float>)magnitude;
    // As integers, infinity and NaN are larger than any number.
    const Vec<int32_t> large = magnitude > (Vec<int32_t>)splat(kLargestAngle);
    Vec<float> square = sine_squared(angle);
    if constexpr (kCareful) {
      for (int i = 0; i < kLanes<float>; ++i) {
        if (!large[i]) continue;
        const float sine = __builtin_sinf(angle[i]);
        square[i] = sine * sine;
      }
    } else {
      beyond |= large;
    }
    return y + inv_beta * square;
  }
};

template <int kVectors, class Activation>
TPE_INLINE void filter_vectors(const FilterLine& line, Index at, Activation& activation) {
  constexpr int kWidth = kLanes<float>;
  Vec<float> sums[kVectors] = {};
  for (Index t = 0; t < line.taps; ++t) {
    const Vec<float> weight = splat(line.weights[t]);
    const float* source = line.from + at + line.offsets[t];
    asm("" : "+r"(source));  // An indexed load would issue as two operations.
    TPE_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] += weight * load(source + v * kWidth);
  }
  if (kVectors == 1 && line.count - at < kWidth) {
    return store(line.to + at, activation(sums[0]), line.count - at);
  }
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v) store(line.to + at + v * kWidth, activation(sums[v]));
}

// Takes `kVectors` at a time, to hide the latency of the sums, and the rest singly.
template <int kVectors, class Activation>
TPE_INLINE void filter_line(const FilterLine line, Activation& activation) {
  constexpr Index kBlock = kVectors * kLanes<float>;
  Index at = 0;
  for (; at + kBlock <= line.count; at += kBlock) filter_vectors<kVectors>(line, at, activation);
  for (; at < line.count; at += kLanes<float>) filter_vectors<1>(line, at, activation);
}

inline void filter(const FilterLine& line) {
  Unchanged unchanged;
  filter_line<8>(line, unchanged);
}

inline void filter_and_snake(const FilterLine& line, float alpha, float inv_beta) {
  Snake<false> quick{splat(alpha), splat(inv_beta), {}};
  filter_line<4>(line, quick);
  // A marked lane has all its bits set, which is a NaN.
  if (sum_lanes<float>((Vec<float>)quick.beyond) == 0) return;
  Snake<true> careful{quick.alpha, quick.inv_beta, {}};
  filter_line<1>(line, careful);
}

}  // namespace tpe::cpu::TPE_ISA
