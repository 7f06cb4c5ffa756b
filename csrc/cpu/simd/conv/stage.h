// Moves data between tensors and tiles, dtype_kernels, transposing and interleaving on the way.
#pragma once

#include "cpu/simd/conv/fusion.h"

namespace tpe::cpu::TPE_ISA {

// Builds vector kOut of kCount interleaved streams (or of their inverse), by merging in the lanes
// that come from input vector kIn.
template <int kWidth, int kCount, bool kInterleave, int kOut, int kIn>
struct PickStreams {
  static constexpr unsigned at(int lane) {
    const int flat = kOut * kWidth + lane;
    const int from = kInterleave ? flat % kCount * kWidth + flat / kCount : lane * kCount + kOut;
    if (from / kWidth == kIn) return kWidth + from % kWidth;
    return kIn == 1 ? from % kWidth : lane;
  }
};

template <class T, int kCount, bool kInterleave, int kOut = 0, int kIn = 1>
TPE_INLINE void mix_streams(const Vec<T>* in, Vec<T>* out) {
  using Pick = PickStreams<kLanes<T>, kCount, kInterleave, kOut, kIn>;
  out[kOut] = shuffle<Pick, T>(kIn == 1 ? in[0] : out[kOut], in[kIn]);
  if constexpr (kIn + 1 < kCount) {
    mix_streams<T, kCount, kInterleave, kOut, kIn + 1>(in, out);
  } else if constexpr (kOut + 1 < kCount) {
    mix_streams<T, kCount, kInterleave, kOut + 1, 1>(in, out);
  }
}

// Each method is written once for both directions; kWrite means from the tile to the tensor.
template <class S, bool kWrite>
class Mover {
  using T = Sum<S>;
  using V = Vec<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  explicit Mover(T slope) : slope_(slope), activates_(slope != 1) {}

  bool all_finite() const { return sum_lanes<T>((V)poison_) == 0 && scalar_poison_ == 0; }

  void move(const PixelCopy job, S* tensor, T* tile) {
    const bool side_by_side = job.channel_stride == 1 && job.channels > 1;
    const Index block = side_by_side ? job.channels : kWidth;
    for (Index c = 0; c < job.channels; c += block) {
      const Index channels = lesser(block, job.channels - c);
      const Index* places = job.places;
      for (const Run* run = job.runs; run != job.runs + job.count; ++run) {
        S* const start = tensor + run->tensor + c * job.channel_stride;
        const Index count = run->count;
        if (side_by_side) {
          Bits<T> poison{};
          // Separate pieces fetch the same channels of a later position, not their neighbours.
          const Index step = job.position_stride * sizeof(S), bytes = channels * sizeof(S);
          const Index ahead =
              step > bytes ? step * lesser(ceil_div(2 * kStreamAhead, bytes), 8) : kStreamAhead;
          for (Index i = 0; i < count; ++i) {
            copy(start + i * job.position_stride, tile + places[i], channels, poison, ahead);
          }
          poison_ |= poison;
        } else if (job.position_stride == 1) {
          move_rows(start, job.channel_stride, channels, count, tile + c, places);
        } else {
          for (Index j = 0; j < channels; ++j) {
            for (Index i = 0; i < count; ++i) {
              one(start + j * job.channel_stride + i * job.position_stride,
                  tile + places[i] + c + j);
            }
          }
        }
        places += count;
      }
    }
  }

  void move(const PlanarCopy job, S* tensor, T* tile) {
    if (job.position_stride == 1) {
      if (job.stride == 1) return move_dense<1>(job, tensor, tile);
      if (job.stride == 2) return move_dense<2>(job, tensor, tile);
      if (job.stride == 3) return move_dense<3>(job, tensor, tile);
      if (job.stride == 4) return move_dense<4>(job, tensor, tile);
    }
    const bool side_by_side = job.channel_stride == 1 && job.channels > 1;
    const Index block = side_by_side ? job.channels : 1;
    for (Index c = 0; c < job.channels; c += block) {
      for (const Line* line = job.lines; line != job.lines + job.count; ++line) {
        move_line(job, *line, tensor + c * job.channel_stride, tile + c * job.plane, block);
      }
    }
  }

 private:
  static TPE_INLINE bool worth_transposing(Index rows, Index length) {
    return lesser(rows, kWidth) * lesser(length, kWidth) * 8 > kWidth * kWidth;
  }

  // v - v is zero unless v is an infinity or a NaN.
  static TPE_INLINE V checked(V v, Bits<T>& poison) {
    poison |= (Bits<T>)(v - v);
    return v;
  }

  TPE_INLINE void one(S* tensor, T* tile) {
    if constexpr (kWrite) {
      scalar_poison_ |= *tile - *tile != 0;
      *tensor = narrow<S>(*tile);
    } else {
      *tile = activated(splat(widen(*tensor)))[0];  // A scalar one would branch on the sign.
    }
  }

  TPE_INLINE V activated(V v) const { return activates_ ? leaky_relu<T>(v, slope_) : v; }

  template <int kCount>
  TPE_INLINE void activate_all(V* v) const {
    if (kWrite || !activates_) return;
    TPE_UNROLL
    for (int i = 0; i < kCount; ++i) v[i] = leaky_relu<T>(v[i], slope_);
  }

  TPE_INLINE void copy(S* tensor, T* tile, Index count, Bits<T>& poison,
                       Index ahead = kStreamAhead) {
    Index i = 0;
    for (; i + kWidth <= count; i += kWidth) {
      __builtin_prefetch((char*)(tensor + i) + ahead, kWrite);
      kWrite ? store(tensor + i, checked(load(tile + i), poison))
             : store(tile + i, activated(load(tensor + i)));
    }
    if (const Index rest = count - i; rest > 0) {
      kWrite ? store(tensor + i, checked(load(tile + i, rest), poison), rest)
             : store(tile + i, activated(load(tensor + i, rest)), rest);
    }
  }

  template <bool kAllRows, bool kWholeRows>
  TPE_INLINE void transposed_block(S* tensor, Index stride, Index rows, Index length, T* tile,
                                   const Index* places, Bits<T>& poison, Index ahead = 0) {
    V v[kWidth];
    TPE_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (kAllRows && kWholeRows) {
        __builtin_prefetch((char*)(tensor + i * stride) + ahead, kWrite);
      }
      if constexpr (kWrite) {
        v[i] = !kWholeRows && i >= length ? V{}
               : kAllRows                 ? load(tile + places[i])
                                          : load(tile + places[i], rows);
        checked(v[i], poison);
      } else {
        v[i] = !kAllRows && i >= rows ? V{}
               : kWholeRows           ? load(tensor + i * stride)
                                      : load(tensor + i * stride, length);
      }
    }
    activate_all<kWidth>(v);
    transpose<T>(v);
    TPE_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (kWrite && (kAllRows || i < rows)) {
        kWholeRows ? store(tensor + i * stride, v[i]) : store(tensor + i * stride, v[i], length);
      } else if (!kWrite && (kWholeRows || i < length)) {
        kAllRows ? store(tile + places[i], v[i]) : store(tile + places[i], v[i], rows);
      }
    }
  }

  // Element j of row i is tensor[i * stride + j], and tile[places[j] + i].
  __attribute__((noinline)) void transposed(S* tensor, Index stride, Index rows, Index length,
                                            T* tile, const Index* places) {
    Bits<T> poison{};
    // Short rows fetch the next block of rows, and long ones further along themselves.
    const Index step = stride * sizeof(S),
                ahead = step <= kStreamAhead ? kWidth * step : 3 * kCacheLine;
    for (Index i = 0; i < rows; i += kWidth) {
      for (Index j = 0; j < length; j += kWidth) {
        const Index height = lesser(rows - i, kWidth), columns = lesser(length - j, kWidth);
        S* const start = tensor + i * stride + j;
        if (height < kWidth) {
          transposed_block<false, false>(start, stride, height, columns, tile + i, places + j,
                                         poison);
        } else if (columns < kWidth) {
          transposed_block<true, false>(start, stride, height, columns, tile + i, places + j,
                                        poison);
        } else {
          transposed_block<true, true>(start, stride, height, columns, tile + i, places + j, poison,
                                       ahead);
        }
      }
    }
    poison_ |= poison;
  }

  template <int kCount, bool kWhole>
  TPE_INLINE void interleaved_block(S* tensor, T* const* streams, Index at, Index count,
                                    Bits<T>& poison) {
    V in[kCount], out[kCount];
    Index mixed[kCount];  // How many lanes of each interleaved vector are in use.
    TPE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      mixed[i] = greater(lesser(count * kCount - i * kWidth, kWidth), 0);
      if constexpr (kWrite) {
        in[i] = checked(kWhole ? load(streams[i] + at) : load(streams[i] + at, count), poison);
      } else {
        in[i] = kWhole ? load(tensor + i * kWidth) : load(tensor + i * kWidth, mixed[i]);
      }
    }
    activate_all<kCount>(in);
    mix_streams<T, kCount, kWrite>(in, out);
    TPE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kWrite) {
        kWhole ? store(tensor + i * kWidth, out[i]) : store(tensor + i * kWidth, out[i], mixed[i]);
      } else {
        kWhole ? store(streams[i] + at, out[i]) : store(streams[i] + at, out[i], count);
      }
    }
  }

  // `transposed` for rows of kCount elements that lie end to end.
  template <int kCount>
  TPE_INLINE void interleaved(S* tensor, Index rows, T* tile, const Index* places) {
    T* streams[kCount];
    for (int i = 0; i < kCount; ++i) streams[i] = tile + places[i];
    Bits<T> poison{};
    Index i = 0;
    for (; i + kWidth <= rows; i += kWidth) {
      for (size_t at = 0; at < kCount * kWidth * sizeof(S); at += kCacheLine) {
        __builtin_prefetch((char*)(tensor + i * kCount) + at + kStreamAhead, kWrite);
      }
      interleaved_block<kCount, true>(tensor + i * kCount, streams, i, kWidth, poison);
    }
    if (i < rows) {
      interleaved_block<kCount, false>(tensor + i * kCount, streams, i, rows - i, poison);
    }
    poison_ |= poison;
  }

  TPE_INLINE void move_rows(S* tensor, Index stride, Index rows, Index length, T* tile,
                            const Index* places) {
    if (stride == 2 && length == 2) return interleaved<2>(tensor, rows, tile, places);
    if (stride == 3 && length == 3) return interleaved<3>(tensor, rows, tile, places);
    if (stride == 4 && length == 4) return interleaved<4>(tensor, rows, tile, places);
    if (worth_transposing(rows, length)) {
      return transposed(tensor, stride, rows, length, tile, places);
    }
    // The longer loop goes inside.
    for (Index i = 0; rows < length && i < rows; ++i) {
      for (Index j = 0; j < length; ++j) one(tensor + i * stride + j, tile + places[j] + i);
    }
    for (Index j = 0; rows >= length && j < length; ++j) {
      for (Index i = 0; i < rows; ++i) one(tensor + i * stride + j, tile + places[j] + i);
    }
  }

  // Contiguous lines of few phases: the common case, with no call for each line.
  template <int kStride>
  void move_dense(const PlanarCopy& job, S* tensor, T* tile) {
    // In the order of the tensor's memory: every channel of one sample, then the next sample.
    for (const Line *first = job.lines, *last = first, *end = first + job.count; first != end;
         first = last) {
      while (++last != end &&
             (job.channels == 1 || last->tensor - first->tensor < job.channel_stride)) {
      }
      move_dense<kStride>(job, first, last, tensor, tile);
    }
  }

  template <int kStride>
  __attribute__((noinline)) void move_dense(const PlanarCopy job, const Line* first,
                                            const Line* last, S* tensor, T* tile) {
    for (Index c = 0; c < job.channels; ++c, tensor += job.channel_stride, tile += job.plane) {
      for (const Line* line = first; line != last; ++line) {
        const Index* phases = job.phases + line->table;
        S* at = tensor + line->tensor;
        T* step = tile + line->tile;
        if constexpr (kStride == 1) {
          if (line->steps == 1) {  // An edge.
            one(at, step + phases[0]);
            continue;
          }
          Bits<T> poison{};
          copy(at, step + phases[0], line->steps, poison);
          if constexpr (kWrite) poison_ |= poison;
        } else {
          for (Index i = 0; i < line->head; ++i) one(at++, step + phases[line->phase + i]);
          step += line->head > 0;
          interleaved<kStride>(at, line->steps, step, phases);
          at += line->steps * kStride;
          for (Index i = 0; i < line->tail; ++i) one(at + i, step + line->steps + phases[i]);
        }
      }
    }
  }

  // `steps` times, phases [first, last) of `channels` channels that lie side by side.
  void move_steps(const PlanarCopy& job, S* tensor, T* tile, const Index* phases, Index first,
                  Index last, Index steps, Index channels) {
    const Index stride = job.stride * job.position_stride;
    if (channels == 1 && job.position_stride == 1) {
      return move_rows(tensor, stride, steps, last - first, tile, phases + first);
    }
    // Where positions lie end to end, one row can take in several phases.
    const Index together = job.position_stride == channels ? last - first : 1;
    for (Index phase = first; phase < last; phase += together) {
      S* const start = tensor + (phase - first) * job.position_stride;
      for (Index j = 0, r = phase, c = 0; j < together * channels; j += kWidth) {
        const Index length = lesser(together * channels - j, kWidth);
        Index places[kWidth] = {};
        for (Index i = 0; i < length; ++i) {
          places[i] = phases[r] + c * job.plane;
          if (++c == channels) c = 0, ++r;
        }
        move_rows(start + j, stride, steps, length, tile, places);
      }
    }
  }

  TPE_INLINE void move_line(const PlanarCopy& job, const Line& line, S* tensor, T* tile,
                            Index channels) {
    const Index* phases = job.phases + line.table;
    tensor += line.tensor;
    tile += line.tile;
    if (line.head > 0) {
      move_steps(job, tensor, tile, phases, line.phase, line.phase + line.head, 1, channels);
      tensor += line.head * job.position_stride;
      ++tile;
    }
    if (line.steps > 0) move_steps(job, tensor, tile, phases, 0, job.stride, line.steps, channels);
    if (line.tail > 0) {
      move_steps(job, tensor + line.steps * job.stride * job.position_stride, tile + line.steps,
                 phases, 0, line.tail, 1, channels);
    }
  }

  const T slope_;
  const bool activates_;
  Bits<T> poison_{};
  bool scalar_poison_ = false;
};

template <class S>
bool all_finite(const void* tensor, Index count) {
  using T = Sum<S>;
  const S* const from = static_cast<const S*>(tensor);
  Bits<T> poison{};
  for (Index i = 0; i < count; i += kLanes<T>) {
    const Vec<T> v = i + kLanes<T> <= count ? load(from + i) : load(from + i, count - i);
    poison |= (Bits<T>)(v - v);
  }
  return sum_lanes<T>((Vec<T>)poison) == 0;
}

template <class S, class Job>
void read(const Job& job, const void* tensor, void* tile) {
  Mover<S, false>(job.slope).move(job, static_cast<S*>(const_cast<void*>(tensor)),
                                  static_cast<Sum<S>*>(tile));
}

template <class S, class Job>
bool write(const Job& job, void* tensor, const void* tile) {
  Mover<S, true> mover(1);
  mover.move(job, static_cast<S*>(tensor), static_cast<Sum<S>*>(const_cast<void*>(tile)));
  return mover.all_finite();
}

}  // namespace tpe::cpu::TPE_ISA
