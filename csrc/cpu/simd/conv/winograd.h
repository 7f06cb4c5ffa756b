// Applies the matrices of toom_cook.h to vectors of channels. Two axes nest the same matrix.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

template <class T, int kScheme, Transform kTransform>
class Transformer {
  using V = Vec<T>;
  static constexpr Matrix kMatrix = matrix_of(kSchemes[kScheme], kTransform);
  static constexpr int kRows = kMatrix.rows, kColumns = kMatrix.columns;
  static constexpr bool kToPoints = kTransform < Transform::kAt;

  // Whether `p` and the next point are opposite. Their rows then differ only in the sign of every
  // other term, as do their columns on the way back.
  static constexpr bool starts_pair(int p) {
    const Scheme& scheme = kSchemes[kScheme];
    if (p < 0 || p + 2 >= scheme.points()) return false;
    if (scheme.finite_points[p] != -scheme.finite_points[p + 1]) return false;
    // Bt and G are like that only if every point has its opposite.
    return scheme.points() % 2 == 0 || kTransform == Transform::kA || kTransform == Transform::kAt;
  }

  // The sum of the terms `kColumn`, `kColumn + kStep` and so on of one row.
  template <int kRow, int kColumn, int kStep, bool kStarted = false>
  static TPE_INLINE V terms(const V* x, V sum = V{}) {
    if constexpr (kColumn >= kColumns) {
      return sum;
    } else if constexpr (kMatrix.at[kRow][kColumn] == 0 ||
                         (!kToPoints && starts_pair(kColumn - 1))) {
      return terms<kRow, kColumn + kStep, kStep, kStarted>(x, sum);
    } else {
      constexpr T kFactor = kMatrix.at[kRow][kColumn];
      // On the way back a pair holds its sum and its difference, and a row takes one of them.
      constexpr bool kOdd = !kToPoints && starts_pair(kColumn) && kRow % 2 == 1;
      const V term = x[kColumn + kOdd] * kFactor;
      return terms<kRow, kColumn + kStep, kStep, true>(x, kStarted ? sum + term : term);
    }
  }

  template <int kRow = 0>
  static TPE_INLINE void rows(const V* x, T* to, Index step, const T* bias) {
    if constexpr (kToPoints && starts_pair(kRow)) {
      const V even = terms<kRow, 0, 2>(x), odd = terms<kRow, 1, 2>(x);
      store(to + kRow * step, even + odd);
      store(to + (kRow + 1) * step, even - odd);
      rows<kRow + 2>(x, to, step, bias);
    } else if constexpr (kRow < kRows) {
      const V sum = terms<kRow, 0, 1>(x);
      store(to + kRow * step, bias ? sum + load(bias) : sum);
      rows<kRow + 1>(x, to, step, bias);
    }
  }

  template <int kPoint = 0>
  static TPE_INLINE void fold_pairs(V* x) {
    if constexpr (starts_pair(kPoint)) {
      const V first = x[kPoint], second = x[kPoint + 1];
      x[kPoint] = first + second, x[kPoint + 1] = first - second;
    }
    if constexpr (kPoint + 1 < kColumns) fold_pairs<kPoint + 1>(x);
  }

  static TPE_INLINE void line(const T* from, Index from_step, T* to, Index to_step,
                              const T* bias = nullptr) {
    V x[kColumns];
    TPE_UNROLL
    for (int i = 0; i < kColumns; ++i) x[i] = load(from + i * from_step);
    if constexpr (!kToPoints) fold_pairs(x);
    rows(x, to, to_step, bias);
  }

  template <bool kNested>
  static void run(const WinogradTiles<T> job) {
    constexpr int kWidth = kLanes<T>;
    const Index point_row = kSchemes[kScheme].points() * job.point_step;
    const Index from_step = kToPoints ? job.inner_step : job.point_step;
    const Index to_step = kToPoints ? job.point_step : job.inner_step;
    const Index from_row = kToPoints ? job.outer_step : point_row;
    const Index to_row = kToPoints ? point_row : job.outer_step;
    for (Index tile = 0; tile < job.count; ++tile) {
      T *const spatial = job.spatial + job.corners[tile], *const points =
                                                              job.points + tile * job.tile_step;
      for (Index c = 0; c < job.width; c += kWidth) {
        const T* const from = (kToPoints ? spatial : points) + c;
        T* const to = (kToPoints ? points : spatial) + c;
        const T* const bias = kTransform == Transform::kAt ? job.bias + c : nullptr;
        if (kTransform == Transform::kAt && !bias) __builtin_unreachable();
        if constexpr (kNested) {
          alignas(V) T half[kRows * kColumns * kWidth];
          _Pragma("GCC unroll 1") for (int i = 0; i < kColumns; ++i) {
            line(from + i * from_row, from_step, half + i * kWidth, kColumns * kWidth);
          }
          _Pragma("GCC unroll 1") for (int i = 0; i < kRows; ++i) {
            line(half + i * kColumns * kWidth, kWidth, to + i * to_step, to_row, bias);
          }
        } else {
          line(from, from_step, to, to_step, bias);
        }
      }
    }
  }

 public:
  static void apply(const WinogradTiles<T>& job) {
    if constexpr (kSchemes[kScheme].axes > 1) {
      if (job.axes > 1) return run<true>(job);
    }
    run<false>(job);
  }
};

template <class T, size_t... kIndex>
constexpr auto all_transforms(std::index_sequence<kIndex...>) {
  return std::array{Transformer<T, kIndex / kTransformCount,
                                static_cast<Transform>(kIndex % kTransformCount)>::apply...};
}

template <class T>
void winograd(int scheme, Transform transform, const WinogradTiles<T>& job) {
  static constexpr auto kAll =
      all_transforms<T>(std::make_index_sequence<kSchemeCount * kTransformCount>{});
  kAll[scheme * kTransformCount + static_cast<int>(transform)](job);
}

}  // namespace tpe::cpu::TPE_ISA
