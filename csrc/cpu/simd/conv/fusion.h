// Activations, and the epilogue of results that have just been stored.
#pragma once

#include "cpu/simd/vector.h"

namespace tpe::cpu::TPE_ISA {

// A slope of 0 is ReLU, which turns -inf into 0 and not into NaN. Both keep a NaN.
template <class T>
TPE_INLINE Vec<T> leaky_relu(Vec<T> v, T slope) {
  const Bits<T> kept = Bits<T>{} - (slope != 0);
  return v < 0 ? (Vec<T>)((Bits<T>)(v * slope) & kept) : v;
}

// `count` neighbouring elements, of one channel or, with `kChannels`, each of its own.
template <class S, bool kChannels>
TPE_INLINE void finish_elements(const Finishing& job, Index at, Index channel, Index count) {
  using T = Sum<S>;
  S* const to = static_cast<S*>(job.tensor) + at;
  const S* const residual = static_cast<const S*>(job.residual);
  const T *const scale = static_cast<const T*>(job.scale),
                 *shift = static_cast<const T*>(job.shift);
  const T slope = job.slope;
  for (Index i = 0; i < count; i += kLanes<T>) {
    const Index lanes = count - i;
    const bool whole = lanes >= kLanes<T>;
    Vec<T> v = whole ? load(to + i) : load(to + i, lanes);
    if (scale && kChannels) {
      const Index used = lesser(lanes, kLanes<T>);
      v = v * load(scale + channel + i, used) + load(shift + channel + i, used);
    } else if (scale) {
      v = v * scale[channel] + shift[channel];
    }
    if (residual) v += whole ? load(residual + at + i) : load(residual + at + i, lanes);
    v = leaky_relu<T>(v, slope);
    whole ? store(to + i, v) : store(to + i, v, lanes);
  }
}

template <class S>
void finish(const Finishing& given) {
  const Finishing job = given;  // A copy, which no store can alias.
  const Run* const end = job.runs + job.count;
  if (job.channel_stride == 1 && job.channels > 1) {
    for (const Run* run = job.runs; run != end; ++run) {
      for (Index i = 0; i < run->count; ++i) {
        finish_elements<S, true>(job, run->tensor + i * job.position_stride, 0, job.channels);
      }
    }
    return;
  }
  for (Index c = 0; c < job.channels; ++c) {
    for (const Run* run = job.runs; run != end; ++run) {
      const Index piece = job.position_stride == 1 ? run->count : 1;
      for (Index i = 0; i < run->count; i += piece) {
        const Index at = c * job.channel_stride + run->tensor + i * job.position_stride;
        finish_elements<S, false>(job, at, c, piece);
      }
    }
  }
}

}  // namespace tpe::cpu::TPE_ISA
