// A vector type over the compiler's extensions. The only file that uses intrinsics.
#pragma once

#define TPE_INLINE inline __attribute__((always_inline))
#define TPE_UNROLL _Pragma("GCC unroll 32")

namespace tpe::cpu::TPE_ISA {

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};

template <class T>
using Vec = typename VectorOf<T, TPE_VECTOR_BYTES>::type;
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;
using Halves = VectorOf<uint16_t, TPE_VECTOR_BYTES / 2>::type;

template <class T>
constexpr int kLanes = TPE_VECTOR_BYTES / sizeof(T);

// The hardware prefetches poorly for stores: asking this far ahead nearly doubles their rate.
constexpr Index kStreamAhead = 1024;

// What a vector of Sum<S> is in memory.
template <class S>
using Stored = std::conditional_t<sizeof(S) == 2, Halves, Vec<Sum<S>>>;

template <class T>
TPE_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

// Stops the compiler from loading a vector again for each use, which is slow if it is unaligned.
template <class V>
TPE_INLINE void keep_in_register([[maybe_unused]] V& v) {
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
}

template <class S>
TPE_INLINE Vec<Sum<S>> widen_all(Stored<S> v) {
  if constexpr (std::is_floating_point_v<S>) {
    return v;
  } else if constexpr (std::is_same_v<S, BFloat16>) {
#if TPE_VECTOR_BYTES == 64
    return (Vec<float>)((Bits<float>)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)v) << 16);
#elif TPE_VECTOR_BYTES == 32
    return (Vec<float>)((Bits<float>)_mm256_cvtepu16_epi32((__m128i)v) << 16);
#else
    return (Vec<float>)(__builtin_convertvector(v, Bits<float>) << 16);
#endif
  } else {
#if TPE_VECTOR_BYTES == 64
    return _mm512_maskz_cvtph_ps(0xffff, (__m256i)v);
#elif TPE_VECTOR_BYTES == 32
    return _mm256_cvtph_ps((__m128i)v);
#else
    Vec<float> wide{};
    for (int i = 0; i < kLanes<float>; ++i) wide[i] = widen(Float16{v[i]});
    return wide;
#endif
  }
}

template <class S>
TPE_INLINE Stored<S> narrow_all(Vec<Sum<S>> v) {
  if constexpr (std::is_floating_point_v<S>) {
    return v;
  } else if constexpr (std::is_same_v<S, BFloat16>) {
    const Bits<float> bits = (Bits<float>)v;
    const Bits<float> rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(v == v ? rounded : Bits<float>{} + 0x7fc0, Halves);
  } else {
#if TPE_VECTOR_BYTES == 64
    return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif TPE_VECTOR_BYTES == 32
    return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
    Halves halves{};
    for (int i = 0; i < kLanes<float>; ++i) halves[i] = narrow<Float16>(v[i]).bits;
    return halves;
#endif
  }
}

template <class S>
TPE_INLINE Vec<Sum<S>> load(const S* from) {
  Stored<S> v;
  __builtin_memcpy(&v, from, sizeof v);
  return widen_all<S>(v);
}

template <class S>
TPE_INLINE void store(S* to, Vec<Sum<S>> v) {
  const Stored<S> stored = narrow_all<S>(v);
  __builtin_memcpy(to, &stored, sizeof stored);
}

// Copies up to 32 bytes, a whole number of Ss, without a call.
template <class S>
TPE_INLINE void copy_few(void* to, const void* from, Index count) {
  const Index bytes = count * sizeof(S);
  TPE_UNROLL
  for (int size = sizeof(Stored<S>); size >= static_cast<int>(sizeof(S)); size /= 2) {
    const Index done = bytes & -(2 * size) & (sizeof(Stored<S>) - 1);
    if (bytes & size) {
      __builtin_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, size);
    }
  }
}

TPE_INLINE Vec<int32_t> word_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Vec<int32_t> numbers;
  __builtin_memcpy(&numbers, kNumbers, sizeof numbers);
  return numbers;
}

#if TPE_VECTOR_BYTES == 32
TPE_INLINE __m256i first_words(Index count) {
  return (__m256i)(word_numbers() < static_cast<int32_t>(count));
}
#endif

// The first `count` lanes, from none to all; the others are zero and their memory is not touched.
template <class S>
TPE_INLINE Vec<Sum<S>> load(const S* from, Index count) {
#if TPE_VECTOR_BYTES == 64
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(S) == 2) {
    return widen_all<S>((Halves)_mm256_maskz_loadu_epi16(mask, from));
  } else if constexpr (sizeof(S) == 4) {
    return _mm512_maskz_loadu_ps(mask, from);
  } else {
    return _mm512_maskz_loadu_pd(mask, from);
  }
#else
#if TPE_VECTOR_BYTES == 32
  if constexpr (sizeof(S) > 2) {
    return (Vec<S>)_mm256_maskload_ps((const float*)from, first_words(count * sizeof(S) / 4));
  }
#endif
  if (count == kLanes<Sum<S>>) return load(from);
  Stored<S> v{};
  copy_few<S>(&v, from, count);
  return widen_all<S>(v);
#endif
}

template <class S>
TPE_INLINE void store(S* to, Vec<Sum<S>> v, Index count) {
  const Stored<S> stored = narrow_all<S>(v);
#if TPE_VECTOR_BYTES == 64
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(S) == 2) {
    _mm256_mask_storeu_epi16(to, mask, (__m256i)stored);
  } else if constexpr (sizeof(S) == 4) {
    _mm512_mask_storeu_ps(to, mask, stored);
  } else {
    _mm512_mask_storeu_pd(to, mask, stored);
  }
#else
  copy_few<S>(to, &stored, count);  // AVX2's masked store is slow on AMD processors.
#endif
}

// The same two, for unrolled code. They are calls where they take many instructions.
#if TPE_VECTOR_BYTES == 64
#define TPE_PART TPE_INLINE
#else
#define TPE_PART __attribute__((noinline))
#endif
template <class S>
TPE_PART Vec<Sum<S>> load_part(const S* from, Index count) {
  return load(from, count);
}
template <class S>
TPE_PART void store_part(S* to, Vec<Sum<S>> v, Index count) {
  store(to, v, count);
}

// For exponents from -126 to 128: the part beyond a whole number, and a value times two to the
// power of that whole number. From 128 on the power is infinite.
#if TPE_VECTOR_BYTES == 64
TPE_INLINE Vec<float> fraction_of(Vec<float> exponent) {
  return _mm512_maskz_reduce_ps(0xffff, exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
TPE_INLINE Vec<float> scaled(Vec<float> value, Vec<float> exponent) {
  return _mm512_maskz_scalef_ps(0xffff, value, exponent);
}
#else
// Truncation, unlike adding a large number, does not depend on the rounding mode.
TPE_INLINE Vec<int32_t> biased_exponent(Vec<float> exponent) {
  return __builtin_convertvector(exponent + 127, Vec<int32_t>);
}
TPE_INLINE Vec<float> fraction_of(Vec<float> exponent) {
  return exponent - (__builtin_convertvector(biased_exponent(exponent), Vec<float>) - 127);
}
TPE_INLINE Vec<float> scaled(Vec<float> value, Vec<float> exponent) {
  return value * (Vec<float>)((Bits<float>)biased_exponent(exponent) << 23);
}
#endif

// A bit for each lane of a comparison's result.
template <class T>
TPE_INLINE unsigned lane_bits(Bits<T> mask) {
#if TPE_VECTOR_BYTES == 64
  return sizeof(T) == 4 ? _mm512_movepi32_mask((__m512i)mask) : _mm512_movepi64_mask((__m512i)mask);
#elif TPE_VECTOR_BYTES == 32
  return sizeof(T) == 4 ? _mm256_movemask_ps((__m256)mask) : _mm256_movemask_pd((__m256d)mask);
#else
  unsigned bits = 0;
  for (int i = 0; i < kLanes<T>; ++i) bits |= (mask[i] & 1) << i;
  return bits;
#endif
}

// Lane i of the result is lane Pick::at(i) of a and b laid end to end.
template <class Pick, class T, size_t... kLane>
TPE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{Pick::at(kLane)...});
#endif
}

template <class Pick, class T>
TPE_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return shuffle<Pick, T>(a, b, std::make_index_sequence<kLanes<T>>{});
}

// The same for 32-bit words that are picked at run time.
TPE_INLINE Vec<int32_t> permute_words(Vec<int32_t> v, Vec<int32_t> picks) {
#if TPE_VECTOR_BYTES == 64
  return (Vec<int32_t>)_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)picks, (__m512i)v);
#elif TPE_VECTOR_BYTES == 32
  return (Vec<int32_t>)_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)picks);
#else
  return Vec<int32_t>{v[picks[0] & 3], v[picks[1] & 3], v[picks[2] & 3], v[picks[3] & 3]};
#endif
}

// Here a negative pick gives zero.
TPE_INLINE Vec<int32_t> pick_words(Vec<int32_t> v, Vec<int32_t> picks) {
  return picks >= 0 ? permute_words(v, picks) : Vec<int32_t>{};
}

// Splits each `kBlock` lanes of a and b in two, and takes their low or their high halves.
template <int kCount, int kBlock, int kUnit, bool kHigh>
struct PickZip {
  static constexpr unsigned at(int i) {
    const int unit = i % kBlock / kUnit;
    return i / kBlock * kBlock + kHigh * kBlock / 2 + unit / 2 * kUnit + i % kUnit +
           unit % 2 * kCount;
  }
};

// One round of a transposition: rows `kApart` apart trade units of `kUnit` lanes.
template <class T, int kBlock, int kUnit, int kApart>
TPE_INLINE void zip_rows(Vec<T>* v) {
  TPE_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kApart) continue;
    const Vec<T> a = v[i], b = v[i + kApart];
    v[i] = shuffle<PickZip<kLanes<T>, kBlock, kUnit, false>, T>(a, b);
    v[i + kApart] = shuffle<PickZip<kLanes<T>, kBlock, kUnit, true>, T>(a, b);
  }
}

// Transposes kLanes vectors: first within 16-byte blocks, where shuffles are cheapest, then
// between them.
template <class T, int kApart = 1>
TPE_INLINE void transpose(Vec<T>* v) {
  constexpr int kBlock = 16 / sizeof(T);
  if constexpr (kApart < kBlock) {
    zip_rows<T, kBlock, 1, kBlock / 2 / kApart>(v);
  } else {
    zip_rows<T, 2 * kApart, kApart, kApart>(v);
  }
  if constexpr (2 * kApart < kLanes<T>) transpose<T, 2 * kApart>(v);
}

template <int kApart>
struct PickNeighbour {
  static constexpr unsigned at(int i) { return i ^ kApart; }
};

template <class T, int kApart = kLanes<T> / 2>
TPE_INLINE T sum_lanes(Vec<T> v) {
  v += shuffle<PickNeighbour<kApart>, T>(v, v);
  if constexpr (kApart > 1) {
    return sum_lanes<T, kApart / 2>(v);
  } else {
    return v[0];
  }
}

}  // namespace tpe::cpu::TPE_ISA
