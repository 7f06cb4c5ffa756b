// The register-tiled product behind every convolution algorithm.
#pragma once

#include "cpu/simd/conv/activate.h"

namespace tpe::cpu::TPE_ISA {

// Where a Gemm's A operand comes from.
enum class Operand { kRows, kAdjacent, kLanes };

// The best tile is 6 x 4 with 32 registers and 6 x 2 with 16. Wider ones are for few rows.
constexpr int kBestVectors = TPE_REGISTERS / 8;
constexpr int max_vectors(Operand operand) {
  return operand == Operand::kAdjacent ? 2 * kBestVectors : TPE_REGISTERS == 32 ? 4 : 3;
}

// A tile needs rows * vectors sums, the vectors of B, and one register for A. Separate rows also
// need an address register each, which allows eight.
constexpr int max_rows(Operand operand, int vectors) {
  constexpr int kFree = TPE_REGISTERS - 1;  // A table, since a division would cost a whole tile.
  constexpr int kRows[] = {kFree,     kFree / 2, kFree / 3, kFree / 4,
                           kFree / 5, kFree / 6, kFree / 7, kFree / 8};
  return std::min(kRows[vectors - 1] - 1, operand == Operand::kAdjacent ? 12
                                          : operand == Operand::kRows   ? 8
                                                                        : 4);
}

template <class T, Operand kOperand, int kRows, int kVectors>
struct Tile {
  static constexpr int kWidth = kLanes<T>;

  static TPE_INLINE void step(Vec<T> (&sums)[kRows][kVectors], const T* const (&a)[kRows], Index k,
                              const T* b) {
    Vec<T> columns[kVectors];
    TPE_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(b + v * kWidth);
    TPE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const T* row = (kOperand == Operand::kAdjacent ? a[0] + r : a[r]) + k;
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] +=
            (kOperand == Operand::kLanes ? load(row + v * kWidth) : splat(*row)) * columns[v];
      }
    }
  }

  static TPE_INLINE void start(Vec<T> (&sums)[kRows][kVectors], const Gemm<T>& p, Index m,
                               Index n) {
    TPE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = p.column_bias ? load(p.column_bias + n + v * kWidth)
                     : p.row_bias  ? splat(p.row_bias[m + r])
                                   : Vec<T>{};
      }
    }
  }

  template <bool kAdd>
  static TPE_INLINE void finish(Vec<T> (&sums)[kRows][kVectors], T* c, Index c_step) {
    TPE_UNROLL
    for (int r = 0; r < kRows; ++r, c += c_step) {
      asm("" : "+r"(c));  // Or the compiler works out every address beforehand, and spills them.
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(c + v * kWidth, kAdd ? sums[r][v] + load(c + v * kWidth) : sums[r][v]);
      }
    }
  }

  // Vector v of a row, whose last vector has `lanes` values.
  static TPE_INLINE Vec<T> read(const void* row, Index at, int v, Index lanes) {
    const T* const from = static_cast<const T*>(row) + at + v * kWidth;
    return v + 1 < kVectors || lanes >= kWidth ? load(from) : load_part(from, lanes);
  }

  // What `scatter` will read and write arrives while the tile is summed.
  static TPE_INLINE void fetch_results(const Gemm<T>& p, Index m, Index n) {
    const T* const residual = static_cast<const T*>(p.epilogue->residual);
    for (const Index* row = p.c_rows + m; row != p.c_rows + m + kRows; ++row) {
      TPE_UNROLL
      for (Index at = 0; at < kVectors * kWidth; at += kCacheLine / sizeof(T)) {
        __builtin_prefetch(p.c + *row + n + at);
        if (residual) __builtin_prefetch(residual + *row + n + at);
      }
    }
  }

  // The end of a tile with `c_rows`.
  static TPE_INLINE void scatter(Vec<T> (&sums)[kRows][kVectors], const Gemm<T>& p, Index m,
                                 Index n) {
    const Index *const rows = p.c_rows + m, lanes = p.n - n - (kVectors - 1) * kWidth;
    const Epilogue* const epilogue = p.epilogue;
    // C's old values are added before the scale, and the residual after it.
    for (const void* addend = p.add ? p.c : nullptr; const bool is_first : {true, false}) {
      TPE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        if (!addend) break;
        sums[i / kVectors][i % kVectors] +=
            read(addend, rows[i / kVectors] + n, i % kVectors, lanes);
      }
      if (!is_first || !epilogue) break;
      addend = epilogue->residual;
      if (!epilogue->scale) continue;
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec<T> scale = read(epilogue->scale, n, v, lanes);
        const Vec<T> shift = epilogue->shift ? read(epilogue->shift, n, v, lanes) : -Vec<T>{};
        TPE_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = sums[r][v] * scale + shift;
      }
    }
    if (epilogue && !epilogue->activation.is_idle()) {
      const T low = epilogue->activation.first, high = epilogue->activation.second;
      TPE_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        sums[i / kVectors][i % kVectors] = clamped<T>(sums[i / kVectors][i % kVectors], low, high);
      }
    }
    T* const c = p.c + n;
    TPE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      T* const row = c + rows[r];
      TPE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        v + 1 < kVectors || lanes >= kWidth ? store(row + v * kWidth, sums[r][v])
                                            : store_part(row + v * kWidth, sums[r][v], lanes);
      }
    }
  }

  // `count` tiles, one below the other from row `m` on.
  static void run(const Gemm<T>& p, Index m, Index n, Index count) {
    const Index a_step = kOperand == Operand::kRows ? 1 : p.a_step, b_step = p.b_step;
    const T* const panel = p.b + n;
    for (; count > 0; --count, m += kRows) {
      if (kOperand == Operand::kRows && p.epilogue) fetch_results(p, m, n);
      Vec<T> sums[kRows][kVectors];
      start(sums, p, m, n);
      const T* a[kRows];
      TPE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        a[r] = p.a + (kOperand == Operand::kAdjacent ? m : p.rows[m + r]) +
               (kOperand == Operand::kLanes ? n : 0);
      }
      const KRange *range = p.ranges, *const end = range + p.count;
      if (p.single_steps) {
        for (; range != end; ++range) step(sums, a, range->a, panel + range->b);
      }
      if (kOperand == Operand::kRows && p.ahead && p.ahead->next < p.ahead->end) {
        Index next = p.ahead->next;
        for (const Index bytes = p.ahead->step; range != end; ++range) {
          const T* b = panel + range->b;
          for (Index k = range->a, stop = k + range->length; k < stop; ++k, b += b_step) {
            __builtin_prefetch(reinterpret_cast<const void*>(next += bytes), 0, 2);
            step(sums, a, k, b);
          }
        }
        p.ahead->next = next;
      }
      for (; range != end; ++range) {
        const T* b = panel + range->b;
        for (Index k = range->a, left = range->length; left > 0; --left, k += a_step, b += b_step) {
          step(sums, a, k, b);
        }
      }
      if (kOperand == Operand::kRows && p.c_rows) {
        scatter(sums, p, m, n);
        continue;
      }
      T* const c = p.c + m * p.c_step + n;
      p.add ? finish<true>(sums, c, p.c_step) : finish<false>(sums, c, p.c_step);
    }
  }
};

template <class T>
using TileFunction = void (*)(const Gemm<T>&, Index m, Index n, Index count);

// Entry i has i + 1 rows.
template <class T, Operand kOperand, int kVectors, size_t... kRow>
constexpr std::array<TileFunction<T>, 12> tiles_of_width(std::index_sequence<kRow...>) {
  return {Tile<T, kOperand, kRow + 1, kVectors>::run...};
}

// Entry i is i + 1 vectors wide.
template <class T, Operand kOperand, size_t... kVector>
constexpr auto all_tiles(std::index_sequence<kVector...>) {
  return std::array{tiles_of_width<T, kOperand, kVector + 1>(
      std::make_index_sequence<max_rows(kOperand, kVector + 1)>{})...};
}

// The next share of `left`, at most `most`. The last two are evened out, since a thin tile is slow.
TPE_INLINE Index next_share(Index left, Index most) {
  return left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
}

template <class T, Operand kOperand>
void multiply(const Gemm<T>& p) {
  constexpr int kMost = max_vectors(kOperand);
  static constexpr auto kTiles = all_tiles<T, kOperand>(std::make_index_sequence<kMost>{});
  if (p.m == 0) return;
  Index widest = kMost;
  while (widest > kBestVectors && max_rows(kOperand, widest) < p.m) --widest;
  for (Index n = 0, vectors; n < p.n; n += vectors * kLanes<T>) {
    vectors = next_share((p.n - n + kLanes<T> - 1) / kLanes<T>, widest);
    // The rows are shared evenly among the fewest tiles, since a thin tile is slow.
    const Index tiles = ceil_div(p.m, max_rows(kOperand, vectors));
    const Index rows = floor_div(p.m, tiles), taller = p.m - rows * tiles;
    if (taller > 0) kTiles[vectors - 1][rows](p, 0, n, taller);
    kTiles[vectors - 1][rows - 1](p, taller * (rows + 1), n, tiles - taller);
  }
}

template <class T>
void gemm(const Gemm<T>& p) {
  p.rows ? multiply<T, Operand::kRows>(p) : multiply<T, Operand::kAdjacent>(p);
}

template <class T>
void lanes(const Gemm<T>& p) {
  multiply<T, Operand::kLanes>(p);
}

}  // namespace tpe::cpu::TPE_ISA
