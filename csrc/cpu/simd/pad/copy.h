// Strided copies and fills of bytes, with no call and no branch for each short piece.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

// Wider moves split more cache lines and are no faster.
constexpr int kMoveBytes = TPE_VECTOR_BYTES < 32 ? TPE_VECTOR_BYTES : 32;

enum class Piece { kOneMove, kTwoMoves, kManyMoves };

// A piece that is no multiple of the move ends with one that overlaps the last. That is right for
// a fill too, since the element's size divides both.
template <bool kFill, int kSize, Piece kPiece>
struct PieceMover {
  TPE_INLINE PieceMover(const char* fill, Index bytes) : last(bytes - kSize) {
    if constexpr (kFill) {
      for (int i = 0; i < kSize; i += 16)
        __builtin_memcpy((char*)&held + i, fill, lesser(kSize, 16));
    }
  }

  TPE_INLINE void move(char* to, const char* from, Index at) {
    if constexpr (!kFill) __builtin_memcpy(&held, from + at, kSize);
    __builtin_memcpy(to + at, &held, kSize);
  }

  TPE_INLINE void operator()(char* to, const char* from) {
    if constexpr (kPiece == Piece::kManyMoves) {
      Index at = 0;
      for (; at + kSize < last; at += 2 * kSize) {
        __builtin_prefetch(to + at + kStreamAhead, 1);
        if constexpr (!kFill) __builtin_prefetch(from + at + kStreamAhead);
        move(to, from, at);
        move(to, from, at + kSize);
      }
      __builtin_prefetch(to + at + kStreamAhead, 1);
      move(to, from, last - kSize);
    } else {
      move(to, from, 0);
    }
    if constexpr (kPiece != Piece::kOneMove) move(to, from, last);
  }

  typename VectorOf<char, kSize>::type held{};
  const Index last;
};

template <bool kFill, int kSize, Piece kPiece>
void move_pieces_by(char* to, const char* from, Index bytes, Loop inner, Loop outer) {
  PieceMover<kFill, kSize, kPiece> move(from, bytes);
  for (Index o = 0; o < outer.count; ++o) {
    for (Index i = 0; i < inner.count; ++i) {
      move(to + o * outer.to + i * inner.to, from + o * outer.from + i * inner.from);
    }
  }
}

template <bool kFill, int kSize>
TPE_INLINE void move_pieces_from(char* to, const char* from, Index bytes, Loop inner, Loop outer) {
  if (bytes == kSize) {
    move_pieces_by<kFill, kSize, Piece::kOneMove>(to, from, bytes, inner, outer);
  } else if (bytes > kSize) {
    move_pieces_by<kFill, kSize, Piece::kTwoMoves>(to, from, bytes, inner, outer);
  } else if constexpr (kSize > 1) {
    move_pieces_from<kFill, kSize / 2>(to, from, bytes, inner, outer);
  }
}

template <bool kFill>
void move_pieces(char* to, const char* from, Index bytes, Loop inner, Loop outer) {
  if (bytes > 2 * kMoveBytes) {
    move_pieces_by<kFill, kMoveBytes, Piece::kManyMoves>(to, from, bytes, inner, outer);
  } else {
    move_pieces_from<kFill, kMoveBytes>(to, from, bytes, inner, outer);
  }
}

// The commonest row has one edge at each end, which `kPair` keeps in registers.
template <class Middle, class Element, bool kFill, bool kPair>
void copy_rows_by(char* to, const char* from, const EdgedRow row, Loop inner, Loop outer) {
  Middle move(nullptr, row.bytes);
  Element value{};
  if constexpr (kFill) __builtin_memcpy(&value, row.fill, sizeof value);
  const Edge pair[2] = {row.edges[0], row.edges[kPair]};
  for (Index o = 0; o < outer.count; ++o) {
    char* target = to + o * outer.to;
    const char* source = from + o * outer.from;
    for (Index i = 0; i < inner.count; ++i, target += inner.to, source += inner.from) {
      __builtin_prefetch(target + kStreamAhead, 1);
      move(target + row.middle.to, source + row.middle.from);
      for (Index e = 0; e < (kPair ? 2 : row.count); ++e) {
        const Edge& edge = kPair ? pair[e] : row.edges[e];
        if constexpr (!kFill) __builtin_memcpy(&value, source + edge.from, sizeof value);
        __builtin_memcpy(target + edge.to, &value, sizeof value);
      }
    }
  }
}

template <class Middle, class Element>
TPE_INLINE auto rows_with_edges(const EdgedRow& row) {
  if (row.count == 2) {
    return row.fill ? copy_rows_by<Middle, Element, true, true>
                    : copy_rows_by<Middle, Element, false, true>;
  }
  return row.fill ? copy_rows_by<Middle, Element, true, false>
                  : copy_rows_by<Middle, Element, false, false>;
}

template <int kSize, Piece kPiece>
TPE_INLINE auto rows_with_middle(const EdgedRow& row) {
  using Middle = PieceMover<false, kSize, kPiece>;
  return row.edge_bytes == 1   ? rows_with_edges<Middle, uint8_t>(row)
         : row.edge_bytes == 2 ? rows_with_edges<Middle, uint16_t>(row)
         : row.edge_bytes == 4 ? rows_with_edges<Middle, uint32_t>(row)
                               : rows_with_edges<Middle, uint64_t>(row);
}

inline void copy_rows(char* to, const char* from, const EdgedRow& row, Loop inner, Loop outer) {
  const auto copy = row.bytes > 2 * kMoveBytes
                        ? rows_with_middle<kMoveBytes, Piece::kManyMoves>(row)
                    : row.bytes > 32 ? rows_with_middle<kMoveBytes, Piece::kTwoMoves>(row)
                                     : rows_with_middle<16, Piece::kTwoMoves>(row);
  copy(to, from, row, inner, outer);
}

}  // namespace tpe::cpu::TPE_ISA
