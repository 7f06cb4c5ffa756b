// Sums taps from tensor to tensor, with vectors along the channels.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

// kVectors vectors of position i from channel c on. Only a lone vector may be short.
template <class S, int kVectors>
TPE_INLINE void sum_pixel(const PixelLine& job, Index i, Index c) {
  using T = Sum<S>;
  constexpr int kWidth = kLanes<T>;
  const Index lanes = lesser(job.channels - c, kWidth);
  Vec<T> sums[kVectors];
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v)
    sums[v] = load(static_cast<const T*>(job.bias) + c + v * kWidth);
  const Tap *const first = job.inner + job.starts[i], *const end = job.inner + job.starts[i + 1];
  for (const Tap* outer = job.outer; outer != job.outer_end; ++outer) {
    for (const Tap* inner = first; inner != end; ++inner) {
      const S* from = static_cast<const S*>(job.source) + outer->tile + inner->tile + c;
      const T* weights = static_cast<const T*>(job.weights) + outer->weight + inner->weight + c;
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> value = kVectors == 1 ? load(from, lanes) : load(from + v * kWidth);
        sums[v] += value * load(weights + v * kWidth);
      }
    }
  }
  S* const to = static_cast<S*>(job.result) + i * job.position_stride + c;
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    __builtin_prefetch((char*)(to + v * kWidth) + kStreamAhead, 1);
    kVectors == 1 ? store(to, sums[v], lanes) : store(to + v * kWidth, sums[v]);
  }
}

template <class S>
void depthwise_pixels(const PixelLine& line) {
  constexpr int kWidth = kLanes<Sum<S>>;
  const PixelLine job = line;  // A copy, which no store can alias.
  for (Index i = 0; i < job.count; ++i) {
    Index c = 0;
    for (; c + 4 * kWidth <= job.channels; c += 4 * kWidth) sum_pixel<S, 4>(job, i, c);
    for (; c + 2 * kWidth <= job.channels; c += 2 * kWidth) sum_pixel<S, 2>(job, i, c);
    for (; c < job.channels; c += kWidth) sum_pixel<S, 1>(job, i, c);
  }
}

}  // namespace tpe::cpu::TPE_ISA
