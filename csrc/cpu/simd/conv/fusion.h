// The epilogue of results that have just been stored.
#pragma once

#include "cpu/simd/conv/activate.h"

namespace tpe::cpu::TPE_ISA {

// `kKinds` stands for the epilogue's own kind, which is then looked up for each vector.
template <class S, Activation::Kind kKind>
class Finisher {
  using T = Sum<S>;

 public:
  // It copies what it needs, so that no store can alias that.
  TPE_INLINE explicit Finisher(const Epilogue& epilogue)
      : residual_(static_cast<const S*>(epilogue.residual)),
        scale_(static_cast<const T*>(epilogue.scale)),
        shift_(static_cast<const T*>(epilogue.shift)),
        alpha_(static_cast<const T*>(epilogue.alpha)),
        inv_beta_(static_cast<const T*>(epilogue.inv_beta)),
        kind_(epilogue.activation.kind),
        first_(epilogue.activation.first),
        second_(epilogue.activation.second) {}

  // What becomes of the sums that belong at `at` in the result. They are of one channel or, with
  // `kChannels`, of that one and the next. `lanes` is given only for a part of a vector.
  template <bool kChannels, class... Lanes>
  TPE_INLINE Vec<T> finished(Vec<T> v, Index at, Index channel, Lanes... lanes) const {
    if (shift_) {
      v = v * row<kChannels>(scale_ + channel, lanes...) +
          row<kChannels>(shift_ + channel, lanes...);
    } else if (scale_) {
      v *= row<kChannels>(scale_ + channel, lanes...);
    }
    if (residual_) v += load(residual_ + at, lanes...);
    const Activation::Kind kind = kKind == Activation::kKinds ? kind_ : kKind;
    if (kind != Activation::kSnake) return activate<T>(kind, v, first_, second_);
    return snake(v, row<kChannels>(alpha_ + channel, lanes...),
                 row<kChannels>(inv_beta_ + channel, lanes...));
  }

  // `count` neighbouring elements, of one channel or, with `kChannels`, of all from the first on.
  template <bool kChannels>
  TPE_INLINE void elements(S* to, const S* from, Index at, Index channel, Index count) const {
    Index i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) {
      store(to + at + i, finished<kChannels>(load(from + at + i), at + i, kChannels ? i : channel));
    }
    if (i == count) return;
    const Vec<T> rest = load(from + at + i, count - i);
    store(to + at + i, finished<kChannels>(rest, at + i, kChannels ? i : channel, count - i),
          count - i);
  }

 private:
  template <bool kChannels, class... Lanes>
  static TPE_INLINE Vec<T> row(const T* values, Lanes... lanes) {
    return kChannels ? load(values, lanes...) : splat(*values);
  }

  const S* const residual_;
  const T *const scale_, *const shift_, *const alpha_, *const inv_beta_;
  const Activation::Kind kind_;
  const T first_, second_;
};

template <class S, Activation::Kind kKind>
void finish_kind(const Finishing& given) {
  const Finishing job = given;
  const Finisher<S, kKind> finisher(job.epilogue);
  S* const to = static_cast<S*>(job.tensor);
  const S* const from = static_cast<const S*>(job.source);
  const Run* const end = job.runs + job.count;
  if (job.channel_stride == 1 && job.channels > 1) {
    // Without rows the channels need not be told apart, so positions that touch are one stretch.
    const bool is_flat =
        job.position_stride == job.channels && !job.epilogue.scale && !job.epilogue.alpha;
    for (const Run* run = job.runs; run != end; ++run) {
      const Index piece = is_flat ? run->count : 1;
      for (Index i = 0; i < run->count; i += piece) {
        finisher.template elements<true>(to, from, run->tensor + i * job.position_stride, 0,
                                         piece * job.channels);
      }
    }
    return;
  }
  for (Index c = 0; c < job.channels; ++c) {
    for (const Run* run = job.runs; run != end; ++run) {
      const Index piece = job.position_stride == 1 ? run->count : 1;
      for (Index i = 0; i < run->count; i += piece) {
        const Index at = c * job.channel_stride + run->tensor + i * job.position_stride;
        finisher.template elements<false>(to, from, at, c, piece);
      }
    }
  }
}

// Only float32 has a loop for each activation.
template <class S, int kKind = 0>
void finish(const Finishing& job) {
  if constexpr (!std::is_same_v<S, float>) {
    finish_kind<S, Activation::kKinds>(job);
  } else if (job.epilogue.activation.kind == kKind) {
    finish_kind<S, static_cast<Activation::Kind>(kKind)>(job);
  } else if constexpr (kKind + 1 < Activation::kKinds) {
    finish<S, kKind + 1>(job);
  }
}

}  // namespace tpe::cpu::TPE_ISA
