// Sums permuted windows of small planes, for `pad_adjoint`.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

// Several planes at once share each window's picks.
template <class S, int kPlanes>
TPE_INLINE void sum_windows(const PlaneSum& job, S* to, const S* from) {
  using T = Sum<S>;
  const Index size = job.planes.to, step = job.planes.from, *start = job.starts;
  for (Index at = 0; at < size; at += kLanes<T>, ++start) {
    Vec<T> sums[kPlanes] = {};
    for (const Window* window = job.windows + start[0]; window != job.windows + start[1];
         ++window) {
      Vec<int32_t> picks;
      __builtin_memcpy(&picks, window->words, sizeof picks);
      TPE_UNROLL
      for (int p = 0; p < kPlanes; ++p) {
        sums[p] += (Vec<T>)pick_words((Vec<int32_t>)load(from + p * step + window->offset), picks);
      }
    }
    TPE_UNROLL
    for (int p = 0; p < kPlanes; ++p) {
      __builtin_prefetch(from + (p + 2 * kPlanes) * step + job.windows[start[0]].offset);
      __builtin_prefetch(to + (p + 2 * kPlanes) * size + at, 1);
      at + kLanes<T> <= size ? store(to + p * size + at, sums[p])
                             : store(to + p * size + at, sums[p], size - at);
    }
  }
}

template <class S>
void sum_planes(const PlaneSum& whole) {
  const PlaneSum job = whole;  // A copy, which no store can alias.
  S* const to = static_cast<S*>(job.to);
  const S* const from = static_cast<const S*>(job.from);
  Index p = 0;
  for (; p + 4 <= job.planes.count; p += 4) {
    sum_windows<S, 4>(job, to + p * job.planes.to, from + p * job.planes.from);
  }
  for (; p < job.planes.count; ++p) {
    sum_windows<S, 1>(job, to + p * job.planes.to, from + p * job.planes.from);
  }
}

}  // namespace tpe::cpu::TPE_ISA
