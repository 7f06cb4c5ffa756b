// The transforms of Winograd's F(3, 2): y[i] = d[i] * g[0] + d[i + 1] * g[1] for i < 3, in four
// multiplies. Two axes nest the same transform, with point 4 * outer + inner.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

template <int kStep, class V>
TPE_INLINE void transform_data(V* d) {
  const V d0 = d[0], d1 = d[kStep], d2 = d[2 * kStep], d3 = d[3 * kStep];
  d[0] = d0 - d2;
  d[kStep] = d1 + d2;
  d[2 * kStep] = d2 - d1;
  d[3 * kStep] = d3 - d1;
}

// The taps are at the first and last points.
template <int kStep, class V>
TPE_INLINE void transform_taps(V* g) {
  g[kStep] = (g[0] + g[3 * kStep]) * 0.5f;
  g[2 * kStep] = (g[0] - g[3 * kStep]) * 0.5f;
}

// Leaves the three outputs at the first three points.
template <int kStep, class V>
TPE_INLINE void transform_products(V* m) {
  const V sum = m[kStep] + m[2 * kStep], difference = m[kStep] - m[2 * kStep];
  m[0] += sum;
  m[kStep] = difference;
  m[2 * kStep] = sum + m[3 * kStep];
}

template <class T, int kPoints>
void winograd_input_of(const Winograd<T> job) {
  for (Index tile = 0; tile < job.count; ++tile) {
    for (Index c = 0; c < job.width; c += kLanes<T>) {
      const T* from = job.spatial + job.corners[tile] + c;
      Vec<T> v[kPoints];
      TPE_UNROLL
      for (int i = 0; i < kPoints; ++i) {
        v[i] = load(from + i / 4 * job.outer_step + i % 4 * job.inner_step);
      }
      TPE_UNROLL
      for (int i = 0; i < kPoints; i += 4) transform_data<1>(v + i);
      if constexpr (kPoints == 16) {
        TPE_UNROLL
        for (int i = 0; i < 4; ++i) transform_data<4>(v + i);
      }
      T* to = job.points + tile * job.tile_step + c;
      TPE_UNROLL
      for (int i = 0; i < kPoints; ++i) store(to + i * job.point_step, v[i]);
    }
  }
}

template <class T, int kPoints>
void winograd_output_of(const Winograd<T> job) {
  constexpr int kRows = kPoints == 16 ? 3 : 1;
  for (Index tile = 0; tile < job.count; ++tile) {
    for (Index c = 0; c < job.width; c += kLanes<T>) {
      const T* from = job.points + tile * job.tile_step + c;
      Vec<T> v[kPoints];
      TPE_UNROLL
      for (int i = 0; i < kPoints; ++i) v[i] = load(from + i * job.point_step);
      if constexpr (kPoints == 16) {
        TPE_UNROLL
        for (int i = 0; i < 4; ++i) transform_products<4>(v + i);
      }
      const Vec<T> bias = job.bias ? load(job.bias + c) : Vec<T>{};
      TPE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        transform_products<1>(v + 4 * row);
        TPE_UNROLL
        for (int i = 0; i < 3; ++i) {
          T* to = job.spatial + job.corners[tile] + row * job.outer_step + i * job.inner_step + c;
          store(to, v[4 * row + i] + (job.add ? load(to) : bias));
        }
      }
    }
  }
}

template <class T, int kPoints>
void winograd_weights_of(T* points, Index size) {
  for (Index c = 0; c < size; c += kLanes<T>) {
    Vec<T> v[kPoints];
    TPE_UNROLL
    for (int i = 0; i < kPoints; i += 12) {
      v[i] = load(points + i * size + c);
      v[i + 3] = load(points + (i + 3) * size + c);
      transform_taps<1>(v + i);
    }
    if constexpr (kPoints == 16) {
      TPE_UNROLL
      for (int i = 0; i < 4; ++i) transform_taps<4>(v + i);
    }
    TPE_UNROLL
    for (int i = 1; i < kPoints - 1; ++i) store(points + i * size + c, v[i]);
  }
}

template <class T>
void winograd_input(const Winograd<T>& job) {
  job.axes == 1 ? winograd_input_of<T, 4>(job) : winograd_input_of<T, 16>(job);
}

template <class T>
void winograd_output(const Winograd<T>& job) {
  job.axes == 1 ? winograd_output_of<T, 4>(job) : winograd_output_of<T, 16>(job);
}

template <class T>
void winograd_weights(T* points, Index size, int axes) {
  axes == 1 ? winograd_weights_of<T, 4>(points, size) : winograd_weights_of<T, 16>(points, size);
}

}  // namespace tpe::cpu::TPE_ISA
