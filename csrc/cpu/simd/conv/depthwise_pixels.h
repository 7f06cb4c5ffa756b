// Sums taps from tensor to tensor, with vectors along the channels. A strip's own values stay in
// registers, and each column of the source is loaded once for all the taps of a run.
#pragma once

#include "cpu/simd/conv/activate.h"

namespace tpe::cpu::TPE_ISA {

// One vector of channels. With `kGeneral` its lanes may form groups, and it may be short. The
// source is then read in the whole vector that ends with it, and picked from that.
template <class S, bool kToWeights, bool kGeneral>
class Strip {
  using T = Sum<S>;
  static constexpr int kWidth = kLanes<T>, kLength = PixelStrip::length(TPE_REGISTERS);
  static constexpr int kMostTaps = TapRun::most_taps(TPE_VECTOR_BYTES);
  using Values = Vec<T>[kLength];

 public:
  static void run(const PixelStrip& job, Index c, Index end) {
    for (; c < end; c += kWidth) Strip(job, c).sum();
  }

 private:
  TPE_INLINE Strip(const PixelStrip& job, Index c)
      : job_(job), c_(c), lanes_(lesser(job.channels - c, kWidth)) {}

  TPE_INLINE void sum() const {
    Values own;
    S* at = static_cast<S*>(job_.own) + c_;
    const Index count = job_.count, step = job_.own_step;
    T* const weights = static_cast<T*>(job_.weights) + c_ * job_.slots;
    TPE_UNROLL
    for (int p = 0; p < kLength; ++p) {
      own[p] = !kToWeights ? load(static_cast<const T*>(job_.bias) + c_)
               : p < count ? read(at + p * step)
                           : Vec<T>{};
    }
    for (const TapRun* run = job_.runs; run != job_.runs_end; ++run) add_run(own, *run, weights);
    if constexpr (kToWeights) return;
    finish(own);
    TPE_UNROLL
    for (int p = 0; p < kLength; ++p, at += step) {
      if (p < count) is_short() ? store_part(at, own[p], lanes_) : store(at, own[p]);
    }
  }

  TPE_INLINE bool is_short() const { return kGeneral && lanes_ < kWidth; }
  template <class Stored>
  TPE_INLINE Vec<T> read(const Stored* from) const {
    return is_short() ? load_part(from, lanes_) : load(from);
  }

  TPE_INLINE void finish(Values& own) const {
    const Epilogue& epilogue = job_.epilogue;
    if (epilogue.scale) {
      const auto row = [&](const void* values) { return static_cast<const T*>(values) + c_; };
      const Vec<T> scale = read(row(epilogue.scale));
      const Vec<T> shift = epilogue.shift ? read(row(epilogue.shift)) : -Vec<T>{};
      TPE_UNROLL
      for (int p = 0; p < kLength; ++p) own[p] = own[p] * scale + shift;
    }
    if (epilogue.activation.is_idle()) return;
    const T low = epilogue.activation.first, high = epilogue.activation.second;
    TPE_UNROLL
    for (int p = 0; p < kLength; ++p) own[p] = clamped<T>(own[p], low, high);
  }

  template <int kTaps = 1>
  TPE_INLINE void add_run(Values& own, const TapRun& run, T* weights) const {
    if (kTaps < kMostTaps && run.taps != kTaps) {
      if constexpr (kTaps < kMostTaps) add_run<kTaps + 1>(own, run, weights);
      return;
    }
    constexpr int kWords = sizeof(T) / 4;
    const int group = kGeneral ? job_.group : 1;
    const int back = kGeneral ? kWidth - lanes_ : 0;
    const Index member_step = job_.line_taps * kWidth;
    for (const Tap* line = job_.lines; line != job_.lines_end; ++line) {
      const S* const source = static_cast<const S*>(job_.source) + line->tile + c_ - back;
      T* slots = weights + (line->weight + run.slot) * kWidth;
      // Every lane of a group takes the source's first member, then its second, and so on.
      Vec<int32_t> picks = (word_numbers() & ~((group - 1) * kWords)) + back * kWords;
      for (int member = 0; member < group; ++member, slots += member_step, picks += kWords) {
        add_taps<kTaps>(own, source, job_.columns + run.column, slots, picks);
      }
    }
  }

  template <int kTaps>
  TPE_INLINE void add_taps(Values& own, const S* source, const Index* columns, T* slots,
                           Vec<int32_t> picks) const {
    // Or the compiler loads every column's offset before the loops, and spills them.
    asm volatile("" : "+r"(columns));
    Vec<T> taps[kTaps];
    TPE_UNROLL
    for (int k = 0; k < kTaps; ++k) taps[k] = kToWeights ? Vec<T>{} : load(slots + k * kWidth);
    TPE_UNROLL
    for (int i = 0; i < kLength + kTaps - 1; ++i) {
      if (__builtin_expect(columns[i] < 0, false)) {
        if (columns[i] == PixelStrip::kEnd) break;
        continue;
      }
      Vec<T> value = load(source + columns[i]);
      if (kGeneral) value = (Vec<T>)permute_words((Vec<int32_t>)value, picks);
      keep_in_register(value);
      TPE_UNROLL
      for (int k = 0; k < kTaps; ++k) {
        if (i < k || i - k >= kLength) continue;
        kToWeights ? taps[k] += value * own[i - k] : own[i - k] += value * taps[k];
      }
    }
    if constexpr (!kToWeights) return;
    TPE_UNROLL
    for (int k = 0; k < kTaps; ++k) store(slots + k * kWidth, load(slots + k * kWidth) + taps[k]);
  }

  const PixelStrip& job_;
  const Index c_, lanes_;
};

template <class S, bool kToWeights>
void pixel_strip(const PixelStrip& job) {
  const Index plain = job.group > 1 ? 0 : job.channels & -kLanes<Sum<S>>;
  Strip<S, kToWeights, false>::run(job, 0, plain);
  if (plain < job.channels) Strip<S, kToWeights, true>::run(job, plain, job.channels);
}

}  // namespace tpe::cpu::TPE_ISA
