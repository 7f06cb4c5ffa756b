// Takes sums through the bias and the epilogue of cpu/simd/activation.h, and stores them.
#pragma once

#include "cpu/simd/activation.h"
#include "cuda/conv/table.h"
#include "cuda/runtime/index.h"
#include "cuda/runtime/numbers.cuh"

namespace tpe::cuda {

using cpu::Activation;

// Where rows allow it, a thread stores this many neighbours at once.
constexpr int kStoreWidth = 4;

// It keeps a NaN.
__device__ inline float clamped(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}

// Any but the leaky ReLU. Inlined at every store, these would outweigh the kernels.
__attribute__((noinline)) __device__ inline float activated(Activation::Kind kind, float x,
                                                            float first, float second) {
  switch (kind) {
    case Activation::kClamp:
      return clamped(x, first, second);
    case Activation::kHardSwish:
      return x * clamped(x + 3, 0, 6) * (1.0f / 6);
    case Activation::kHardSigmoid:
      return clamped(x + 3, 0, 6) * (1.0f / 6);
    case Activation::kSilu:
      return __fdividef(x, 1 + expf(-x));
    case Activation::kGelu:
      return 0.5f * x * (1 + erff(x * 0.70710678f));
    case Activation::kTanhGelu:
      return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case Activation::kSigmoid:
      return __fdividef(1, 1 + expf(-x));
    case Activation::kTanh:
      return tanhf(x);
    default:
      return x > 0 ? x : first * expm1f(x);
  }
}

// One channel's bias, scale and shift.
struct Affine {
  float factor, addend;
};

template <class S>
struct Writer {
  S* target;
  const S* bias;
  const float *scale, *shift;  // Both or neither.
  int bias_stride;
  Activation::Kind kind;
  float first, second;

  Writer(const ConvPlan& plan, const ConvData& data)
      : Writer(plan, data, data.epilogue ? *data.epilogue : cpu::Epilogue{}) {}

  bool can_store_packs() const { return is_aligned(target, kStoreWidth * sizeof(S)); }

  __device__ Affine affine(int channel) const {
    const float added = bias ? to_sum(bias[channel * bias_stride]) : 0;
    if (!scale) return {1, added};
    return {scale[channel], added * scale[channel] + shift[channel]};
  }

  template <int kWidth>
  __device__ void put(int offset, Affine affine, Pack<float, kWidth> sums) const {
#pragma unroll
    for (float& sum : sums.at) sum = sum * affine.factor + affine.addend;
    put(offset, sums);
  }

  // For sums that have been through their `affine`.
  template <int kWidth>
  __device__ void put(int offset, Pack<float, kWidth> sums) const {
    using Stored = Pack<S, kWidth>;
    if (kind != Activation::kLeakyRelu) {
#pragma unroll
      for (float& sum : sums.at) sum = activated(kind, sum, first, second);
    } else if (first != 1) {
      // ReLU turns -inf into 0 and not into NaN.
#pragma unroll
      for (float& sum : sums.at) sum = sum < 0 ? (first ? sum * first : 0) : sum;
    }
    Stored stored;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) stored.at[e] = from_sum<S>(sums.at[e]);
    *reinterpret_cast<Stored*>(target + offset) = stored;
  }

 private:
  Writer(const ConvPlan& plan, const ConvData& data, const cpu::Epilogue& epilogue)
      : target(static_cast<S*>(plan.target == Target::kY ? data.y : data.x)),
        bias(static_cast<const S*>(data.bias)),
        scale(static_cast<const float*>(epilogue.scale)),
        shift(static_cast<const float*>(epilogue.shift)),
        bias_stride(plan.bias_stride),
        kind(epilogue.activation.kind),
        first(epilogue.activation.first),
        second(epilogue.activation.second) {}
};

}  // namespace tpe::cuda
