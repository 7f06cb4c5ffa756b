// A product whose vectors run along the summed index.
#pragma once

#include "cpu/simd/conv/gemm.h"

namespace tpe::cpu::TPE_ISA {

constexpr int kDotRows = TPE_REGISTERS == 32 ? 4 : 3, kDotColumns = TPE_REGISTERS == 32 ? 4 : 3;

template <class T, int kRows, int kColumns>
struct DotTile {
  template <bool kWhole>
  static TPE_INLINE void step(Vec<T> (&sums)[kRows][kColumns], const Gemm<T>& p,
                              const T* const (&a)[kRows], Index k, const T* b, Index count) {
    Vec<T> columns[kColumns];
    TPE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      columns[c] = kWhole ? load(b + c * p.b_step) : load(b + c * p.b_step, count);
    }
    TPE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      Vec<T> row = kWhole ? load(a[r] + k) : load(a[r] + k, count);
      if (kColumns > 1) keep_in_register(row);
      TPE_UNROLL
      for (int c = 0; c < kColumns; ++c) sums[r][c] += row * columns[c];
    }
  }

  static void run(const Gemm<T>& p, Index m, Index n) {
    Vec<T> sums[kRows][kColumns];
    TPE_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) sums[i / kColumns][i % kColumns] = Vec<T>{};
    for (const KRange* range = p.ranges; range != p.ranges + p.count; ++range) {
      const T* a[kRows];
      TPE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        a[r] = p.a + (p.rows ? p.rows[m + r] : (m + r) * p.a_step) + range->a;
      }
      const T* b = p.b + n * p.b_step + range->b;
      Index k = 0;
      for (; k + kLanes<T> <= range->length; k += kLanes<T>) step<true>(sums, p, a, k, b + k, 0);
      if (k < range->length) step<false>(sums, p, a, k, b + k, range->length - k);
    }
    TPE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TPE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        p.c[(m + r) * p.c_step + n + c] += sum_lanes<T>(sums[r][c]);
      }
    }
  }
};

template <class T, size_t... kTile>
constexpr auto dot_tiles(std::index_sequence<kTile...>) {
  return std::array{DotTile<T, kTile / kDotColumns + 1, kTile % kDotColumns + 1>::run...};
}

// Each row of B is read from memory once, so B may be large.
template <class T>
void dots(const Gemm<T>& p) {
  static constexpr auto kTiles = dot_tiles<T>(std::make_index_sequence<kDotRows * kDotColumns>{});
  for (Index n = 0, columns; n < p.n; n += columns) {
    columns = next_share(p.n - n, kDotColumns);
    for (Index m = 0, rows; m < p.m; m += rows) {
      rows = next_share(p.m - m, kDotRows);
      kTiles[(rows - 1) * kDotColumns + columns - 1](p, m, n);
    }
  }
}

}  // namespace tpe::cpu::TPE_ISA
