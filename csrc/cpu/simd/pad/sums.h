// Sums of strided boxes, for the edges of `pad_adjoint`.
#pragma once

#include "cpu/simd/pad/copy.h"

namespace tpe::cpu::TPE_ISA {

template <class S>
void sum_contiguous_boxes(const BoxSum job) {
  using T = Sum<S>;
  for (Index o = 0; o < job.outer.count; ++o) {
    for (Index i = 0; i < job.inner.count; i += kLanes<T>) {
      const Index count = lesser(job.inner.count - i, kLanes<T>), kept = o * job.inner.count + i;
      Vec<T> sum = job.first ? Vec<T>{} : load(static_cast<T*>(job.carry) + kept, count);
      for (const Addend* term = job.terms; term != job.terms + job.count; ++term) {
        sum += load(static_cast<const S*>(job.from) + term->offset + o * term->outer + i, count);
      }
      if (job.last) {
        store(static_cast<S*>(job.to) + o * job.outer.to + i, sum, count);
      } else {
        store(static_cast<T*>(job.carry) + kept, sum, count);
      }
    }
  }
}

// A `kCount` above zero is the number of terms, and says that they are the whole sum.
template <class S, int kCount>
void sum_strided_boxes(const BoxSum job) {
  using T = Sum<S>;
  Addend held[kCount + 1];
  for (int t = 0; t < kCount; ++t) held[t] = job.terms[t];
  const Addend* terms = kCount ? held : job.terms;
  for (Index o = 0; o < job.outer.count; ++o) {
    for (Index i = 0; i < job.inner.count; ++i) {
      const Index kept = o * job.inner.count + i;
      T sum = kCount || job.first ? T{} : static_cast<T*>(job.carry)[kept];
      for (Index t = 0; t < (kCount ? kCount : job.count); ++t) {
        const Index at = terms[t].offset + o * terms[t].outer + i * terms[t].inner;
        sum += widen(static_cast<const S*>(job.from)[at]);
      }
      if (kCount || job.last) {
        static_cast<S*>(job.to)[o * job.outer.to + i * job.inner.to] = narrow<S>(sum);
      } else {
        static_cast<T*>(job.carry)[kept] = sum;
      }
    }
  }
}

// Whole rows and their edges. A `kCount` above zero is the number of terms. `kPair` says that the
// edges are two sums of two.
template <class S, int kCount, bool kPair>
void sum_edged_rows(const BoxSum job) {
  using T = Sum<S>;
  Addend held[kCount + 1];
  for (int t = 0; t < kCount; ++t) held[t] = job.terms[t];
  const Addend* terms = kCount ? held : job.terms;
  Edge pair[4];
  for (int e = 0; e < (kPair ? 4 : 0); ++e) pair[e] = job.edges[e];
  const Index count = kCount ? kCount : job.count, length = job.inner.count;
  const Index bytes = length * sizeof(S);
  PieceMover<false, kMoveBytes, Piece::kManyMoves> copy_long(nullptr, bytes);
  PieceMover<false, kMoveBytes, Piece::kTwoMoves> copy_medium(nullptr, bytes);
  PieceMover<false, 16, Piece::kTwoMoves> copy_short(nullptr, bytes);
  const bool copies = kCount == 1 && bytes >= 16;

  for (Index o = 0; o < job.outer.count; ++o) {
    S* const to = static_cast<S*>(job.to) + o * job.outer.to;
    const auto row = [&](Index t) {
      return static_cast<const S*>(job.from) + terms[t].offset + o * terms[t].outer;
    };
    if (copies) {
      char* const target = reinterpret_cast<char*>(to);
      const char* const source = reinterpret_cast<const char*>(row(0));
      bytes > 2 * kMoveBytes ? copy_long(target, source)
      : bytes > 32           ? copy_medium(target, source)
                             : copy_short(target, source);
    }
    for (Index i = 0; !copies && i < length; i += kLanes<T>) {
      const Index lanes = lesser(length - i, kLanes<T>);
      Vec<T> sum = load(row(0) + i, lanes);
      for (Index t = 1; t < count; ++t) sum += load(row(t) + i, lanes);
      store(to + i, sum, lanes);
    }
    const auto column = [&](const Edge& edge) {
      T sum = widen(row(0)[edge.from]);
      for (Index t = 1; t < count; ++t) sum += widen(row(t)[edge.from]);
      return sum;
    };
    if constexpr (kPair) {
      to[pair[0].to] = narrow<S>(column(pair[0]) + column(pair[1]));
      to[pair[2].to] = narrow<S>(column(pair[2]) + column(pair[3]));
      continue;
    }
    for (const Edge *edge = job.edges, *end = edge + job.edge_count; edge != end;) {
      const Index at = edge->to;
      T sum = column(*edge);
      while (++edge != end && edge->to == at) sum += column(*edge);
      to[at] = narrow<S>(sum);
    }
  }
}

template <class S, bool kPair>
TPE_INLINE void sum_edged_rows_of(const BoxSum& job) {
  job.count == 1   ? sum_edged_rows<S, 1, kPair>(job)
  : job.count == 2 ? sum_edged_rows<S, 2, kPair>(job)
                   : sum_edged_rows<S, 0, kPair>(job);
}

template <class S>
void sum_boxes(const BoxSum& job) {
  if (job.edge_count > 0 && job.count > 0) {
    const Edge* edges = job.edges;
    const bool pair = job.edge_count == 4 && edges[0].to == edges[1].to &&
                      edges[1].to != edges[2].to && edges[2].to == edges[3].to;
    return pair ? sum_edged_rows_of<S, true>(job) : sum_edged_rows_of<S, false>(job);
  }
  bool contiguous = job.inner.to == 1;
  for (Index t = 0; t < job.count; ++t) contiguous &= job.terms[t].inner == 1;
  const Index whole = job.first && job.last ? job.count : 0;
  if (contiguous) return sum_contiguous_boxes<S>(job);
  if (whole == 2) return sum_strided_boxes<S, 2>(job);
  sum_strided_boxes<S, 0>(job);
}

}  // namespace tpe::cpu::TPE_ISA
