// The filters of the anti-aliased activation, and the snake that follows the first of them.
#pragma once

#include "cpu/simd/conv/activate.h"

namespace tpe::cpu::TPE_ISA {

struct Unchanged {
  TPE_INLINE Vec<float> operator()(Vec<float> y) const { return y; }
};

struct Snake {
  Vec<float> alpha, inv_beta;

  TPE_INLINE Vec<float> operator()(Vec<float> y) const { return snake(y, alpha, inv_beta); }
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
  Snake activation{splat(alpha), splat(inv_beta)};
  filter_line<4>(line, activation);
}

}  // namespace tpe::cpu::TPE_ISA
