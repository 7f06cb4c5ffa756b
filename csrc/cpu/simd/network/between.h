// The norms and pools of kernels.h.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

TPE_INLINE float square_root(float value) { return __builtin_sqrtf(value); }
TPE_INLINE double square_root(double value) { return __builtin_sqrt(value); }

template <class T>
void fold_norm(const NormFolding& given) {
  const NormFolding job = given;  // A copy, which no store can alias.
  for (Index c = 0; c < job.channels; c += kLanes<T>) {
    const Index lanes = lesser(job.channels - c, kLanes<T>);
    Vec<T> scale = splat<T>(job.factor), shift{};
    if (job.scale) scale *= load(static_cast<const T*>(job.scale) + c, lanes);
    if (job.variance) {
      Vec<T> spread =
          load(static_cast<const T*>(job.variance) + c, lanes) + static_cast<T>(job.eps);
      TPE_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) spread[i] = square_root(spread[i]);
      scale /= spread;
    }
    if (job.shift) shift = load(static_cast<const T*>(job.shift) + c, lanes);
    if (job.mean) shift -= scale * load(static_cast<const T*>(job.mean) + c, lanes);
    store(static_cast<T*>(job.folded_scale) + c, scale, lanes);
    store(static_cast<T*>(job.folded_shift) + c, shift, lanes);
  }
}

// The sum of `count` neighbouring values or, with `kSquared`, of their squared distances from a
// mean.
template <bool kSquared, class S>
TPE_INLINE Sum<S> sum_along(const S* values, Index count, Sum<S> mean = 0) {
  using T = Sum<S>;
  constexpr int kWidth = kLanes<T>;
  Vec<T> even{}, odd{};
  Index i = 0;
  for (; i + 2 * kWidth <= count; i += 2 * kWidth) {
    const Vec<T> a = load(values + i), b = load(values + i + kWidth);
    even += kSquared ? (a - mean) * (a - mean) : a, odd += kSquared ? (b - mean) * (b - mean) : b;
  }
  for (; i < count; i += kWidth) {
    const Index lanes = lesser(count - i, kWidth);
    const Vec<T> a = load(values + i, lanes), means = splat(mean);
    const Vec<T> away = a - load(reinterpret_cast<const T*>(&means), lanes);
    even += kSquared ? away * away : a;
  }
  return sum_lanes<T>(even + odd);
}

// kVectors vectors of channels from `c` on. `lanes` is given only for a part of one.
template <class S, int kVectors, class... Lanes>
TPE_INLINE void moments_across(const Moments& job, Index c, Lanes... lanes) {
  using T = Sum<S>;
  const S *const first = static_cast<const S*>(job.source) + c, *pixel = first;
  Vec<T> means[kVectors] = {}, squares[kVectors] = {};
  for (Index p = 0; p < job.positions; ++p, pixel += job.channels) {
    TPE_UNROLL
    for (int v = 0; v < kVectors; ++v) means[v] += load(pixel + v * kLanes<T>, lanes...);
  }
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    means[v] /= static_cast<T>(job.positions);
    store(static_cast<T*>(job.means) + c + v * kLanes<T>, means[v], lanes...);
  }
  if (!job.squares) return;
  pixel = first;
  for (Index p = 0; p < job.positions; ++p, pixel += job.channels) {
    TPE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> away = load(pixel + v * kLanes<T>, lanes...) - means[v];
      squares[v] += away * away;
    }
  }
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v)
    store(static_cast<T*>(job.squares) + c + v * kLanes<T>, squares[v], lanes...);
}

template <class S>
void moments(const Moments& job) {
  using T = Sum<S>;
  constexpr int kWidth = kLanes<T>;
  if (job.channels == 1) {
    const S* const values = static_cast<const S*>(job.source);
    const T mean = sum_along<false>(values, job.positions) / job.positions;
    *static_cast<T*>(job.means) = mean;
    if (job.squares) *static_cast<T*>(job.squares) = sum_along<true>(values, job.positions, mean);
    return;
  }
  Index c = 0;
  for (; c + 6 * kWidth <= job.channels; c += 6 * kWidth) moments_across<S, 6>(job, c);
  for (; c + 2 * kWidth <= job.channels; c += 2 * kWidth) moments_across<S, 2>(job, c);
  for (; c < job.channels; c += kWidth)
    moments_across<S, 1>(job, c, lesser(job.channels - c, kWidth));
}

template <class S>
void normalize(void* result, const void* source, Index positions, Index channels, double eps) {
  using T = Sum<S>;
  S* to = static_cast<S*>(result);
  const S* from = static_cast<const S*>(source);
  for (Index p = 0; p < positions; ++p, to += channels, from += channels) {
    const T mean = sum_along<false>(from, channels) / channels;
    const T variance = sum_along<true>(from, channels, mean) / channels + eps;
    const Vec<T> scale = splat(1 / square_root(variance));
    Index c = 0;
    for (; c + kLanes<T> <= channels; c += kLanes<T>)
      store(to + c, (load(from + c) - mean) * scale);
    if (c < channels) store(to + c, (load(from + c, channels - c) - mean) * scale, channels - c);
  }
}

// A NaN wins, as in stock.
template <class S, int kVectors, class... Lanes>
TPE_INLINE void pool_pixel(const PoolLine& job, Index i, Index c, Lanes... lanes) {
  using T = Sum<S>;
  const Index start = i * job.stride - job.before;
  const Index first = greater(start, 0), end = lesser(start + job.kernel, job.size);
  Vec<T> most[kVectors];
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v) most[v] = splat<T>(-__builtin_inff());
  for (const Index* line = job.lines; line != job.lines_end; ++line) {
    for (Index at = first; at < end; ++at) {
      const S* const from = static_cast<const S*>(job.source) + *line + at * job.channels + c;
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> value = load(from + v * kLanes<T>, lanes...);
        const Vec<T> larger = value > most[v] ? value : most[v];
        most[v] = value == value ? larger : value;
      }
    }
  }
  S* const to = static_cast<S*>(job.result) + i * job.channels + c;
  TPE_UNROLL
  for (int v = 0; v < kVectors; ++v) store(to + v * kLanes<T>, most[v], lanes...);
}

template <class S>
void max_pool(const PoolLine& line) {
  constexpr int kWidth = kLanes<Sum<S>>;
  const PoolLine job = line;
  for (Index i = 0; i < job.count; ++i) {
    Index c = 0;
    for (; c + 4 * kWidth <= job.channels; c += 4 * kWidth) pool_pixel<S, 4>(job, i, c);
    for (; c < job.channels; c += kWidth)
      pool_pixel<S, 1>(job, i, c, lesser(job.channels - c, kWidth));
  }
}

}  // namespace tpe::cpu::TPE_ISA
