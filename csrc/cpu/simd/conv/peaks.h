// The largest magnitudes along the rows or the columns of a tile. They are compared as integers,
// which puts infinity above every number and NaN above infinity.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

template <class T>
TPE_INLINE Vec<T> magnitude(Vec<T> v) {
  return (Vec<T>)((Bits<T>)v & ~(Bits<T>)splat(T{-0.0}));
}

template <class T>
TPE_INLINE Vec<T> louder(Vec<T> a, Vec<T> b) {
  using Levels = Vec<Level<T>>;
  return (Vec<T>)((Levels)a > (Levels)b ? (Levels)a : (Levels)b);
}

// Lane i of v[0] becomes the loudest lane of v[i]. These are the rounds of `transpose`, and after
// each the two rows that hold the same sources merge, so the compiler drops half of the next.
template <class T, int kApart = 1>
TPE_INLINE void fold_rows(Vec<T>* v) {
  constexpr int kBlock = 16 / sizeof(T), kPartner = kApart < kBlock ? kBlock / 2 / kApart : kApart;
  zip_rows < T, kApart < kBlock ? kBlock : 2 * kApart, kApart<kBlock ? 1 : kApart, kPartner>(v);
  TPE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (!(i & kPartner)) v[i] = louder<T>(v[i], v[i + kPartner]);
  }
  if constexpr (2 * kApart < kLanes<T>) fold_rows<T, 2 * kApart>(v);
}

template <class T>
T row_peaks(const T* tile, Index step, Index rows, Index width, T* peaks) {
  constexpr int kWidth = kLanes<T>;
  Vec<T> top{};
  for (Index first = 0; first < rows; first += kWidth) {
    Vec<T> v[kWidth];
    if (first + kWidth <= rows) {
      const T* const start = tile + first * step;
      TPE_UNROLL
      for (int i = 0; i < kWidth; ++i) v[i] = magnitude<T>(load(start + i * step));
      for (Index c = kWidth; c < width; c += kWidth) {
        TPE_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          v[i] = louder<T>(v[i], magnitude<T>(load(start + i * step + c)));
        }
      }
    } else {
      TPE_UNROLL
      for (int i = 0; i < kWidth; ++i) {
        v[i] = Vec<T>{};
        for (Index c = 0; c < width && first + i < rows; c += kWidth) {
          v[i] = louder<T>(v[i], magnitude<T>(load(tile + (first + i) * step + c)));
        }
      }
    }
    fold_rows<T>(v);
    top = louder<T>(top, v[0]);
    store(peaks + first, louder<T>(v[0], load(peaks + first)));
  }
  Level<T> loudest = 0;
  for (int i = 0; i < kWidth; ++i) loudest = greater(loudest, ((Vec<Level<T>>)top)[i]);
  return __builtin_bit_cast(T, loudest);
}

template <class T>
void column_peaks(const ColumnPeaks<T>& given) {
  const ColumnPeaks<T> job = given;  // A copy, which no store can alias.
  for (Index i = 0; i < job.length; i += kLanes<T>) {
    Vec<T> peak = job.merges ? load(job.peaks + i) : Vec<T>{};
    const auto row = [&](Index r) { return job.tile + job.rows[r] + i; };
    Index r = 0;
    for (; !job.scales && r + 4 <= job.count; r += 4) {
      const Vec<T> first = louder<T>(magnitude<T>(load(row(r))), magnitude<T>(load(row(r + 1))));
      const Vec<T> last = louder<T>(magnitude<T>(load(row(r + 2))), magnitude<T>(load(row(r + 3))));
      peak = louder<T>(peak, louder<T>(first, last));
    }
    for (; r < job.count; ++r) {
      const Vec<T> v = load(row(r));
      peak = louder<T>(peak, magnitude<T>(job.scales ? v * job.scales[r] : v));
    }
    store(job.peaks + i, peak);
  }
}

template <class T>
Index find_below(const T* values, const T* limits, Index from, Index end) {
  for (Index first = from & -kLanes<T>; first < end; first += kLanes<T>) {
    const auto below = magnitude<T>(load(values + first)) < load(limits + first);
    const uint64_t lanes = lane_bits<T>((Bits<T>)below) >> greater(from - first, 0);
    if (lanes) return lesser(greater(first, from) + __builtin_ctzll(lanes), end);
  }
  return end;
}

}  // namespace tpe::cpu::TPE_ISA
