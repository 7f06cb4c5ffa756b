// Sums a list of taps along lines of a planar tile, and interleaves the phases straight into the
// tensor. With one multiply for each load this is for layers that wait for memory anyway.
#pragma once

#include "cpu/simd/conv/stage.h"

namespace tpe::cpu::TPE_ISA {

template <class S, int kStride>
class TapSummer {
  using T = Sum<S>;
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;
  static constexpr int kMost = kStride <= 2 || TPE_REGISTERS == 32 ? 4 : 2;

 public:
  static bool run(const DepthwiseLines job) {
    Bits<T> poison{};
    const char* upcoming = static_cast<const char*>(job.upcoming);
    for (Index group = 0; group < job.groups; ++group) {
      const T* tile = static_cast<const T*>(job.tile) + group * job.tile_group_step;
      for (Index c = 0; c < job.channels; ++c) {
        const Index channel = group * job.channels + c;
        const T* weights = static_cast<const T*>(job.weights) + group * job.weight_group_step +
                           c * job.weight_step;
        const V bias = job.bias ? splat(static_cast<const T*>(job.bias)[channel]) : V{};
        for (const Line* line = job.lines; line != job.lines + job.count; ++line) {
          S* to = static_cast<S*>(job.tensor) + channel * job.channel_stride + line->tensor;
          const T* from = tile + line->tile;
          const Index* starts = job.starts + 2 * line->table;
          Index left = line->steps * kStride + line->tail;
          constexpr Index kBlock = kMost * kStride * kWidth;
          for (; left > 0; left -= kBlock, to += kBlock, from += kMost * kWidth) {
            const Index fetch =
                job.upcoming_bytes * lesser(left, kBlock) >> DepthwiseLines::kFraction;
            for (Index i = 0; i < fetch; i += kCacheLine) __builtin_prefetch(upcoming + i, 0, 2);
            upcoming += fetch;
            if (left >= kBlock) {
              block<kMost, true>(job.taps, starts, from, weights, bias, to, left, poison);
            } else if (left > kBlock / 2) {
              block<kMost, false>(job.taps, starts, from, weights, bias, to, left, poison);
            } else if (left > kStride * kWidth) {
              block<2, false>(job.taps, starts, from, weights, bias, to, left, poison);
            } else {
              block<1, false>(job.taps, starts, from, weights, bias, to, left, poison);
            }
          }
        }
      }
    }
    return sum_lanes<T>((V)poison) == 0;
  }

 private:
  template <int kVectors, bool kWhole>
  static TPE_INLINE void block(const Tap* taps, const Index* starts, const T* from,
                               const T* weights, V bias, S* to, Index left, Bits<T>& poison) {
    V sums[kVectors][kStride];
    TPE_UNROLL
    for (int i = 0; i < kVectors * kStride; ++i) sums[i / kStride][i % kStride] = bias;
    for (const Tap *tap = taps + starts[0], *end = taps + starts[1]; kStride > 1 && tap != end;
         tap += kStride) {
      V each[kStride];
      TPE_UNROLL
      for (int r = 0; r < kStride; ++r) each[r] = splat(weights[tap[r].weight]);
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        V value = load(from + tap->tile + v * kWidth);
        keep_in_register(value);
        TPE_UNROLL
        for (int r = 0; r < kStride; ++r) sums[v][r] += each[r] * value;
      }
    }
    TPE_UNROLL
    for (int r = 0; r < kStride; ++r) {
      const Tap* const end = taps + starts[2 * r + 2];
      for (const Tap* tap = taps + starts[2 * r + 1]; tap != end; ++tap) {
        const V weight = splat(weights[tap->weight]);
        const T* source = from + tap->tile;
        asm("" : "+r"(source));  // An indexed load would issue as two operations.
        TPE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v][r] += weight * load(source + v * kWidth);
      }
    }
    TPE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      V mixed[kStride] = {sums[v][0]};
      if constexpr (kStride > 1) mix_streams<T, kStride, true>(sums[v], mixed);
      TPE_UNROLL
      for (int r = 0; r < kStride; ++r) {
        const Index at = (v * kStride + r) * kWidth;
        if (!kWhole && at >= left) return;
        // Lanes past the end may be poisoned too. That only costs a look at the weights.
        poison |= (Bits<T>)(mixed[r] - mixed[r]);
        if (at * sizeof(S) % kCacheLine == 0)
          __builtin_prefetch((char*)(to + at) + kStreamAhead, 1);
        kWhole ? store(to + at, mixed[r]) : store(to + at, mixed[r], lesser(left - at, kWidth));
      }
    }
  }
};

template <class S>
bool depthwise_lines(const DepthwiseLines& job) {
  constexpr bool (*kByStride[])(DepthwiseLines) = {TapSummer<S, 1>::run, TapSummer<S, 2>::run,
                                                   TapSummer<S, 3>::run, TapSummer<S, 4>::run};
  return kByStride[job.stride - 1](job);
}

}  // namespace tpe::cpu::TPE_ISA
