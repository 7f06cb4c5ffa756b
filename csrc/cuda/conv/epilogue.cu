// The epilogue's rows, and the epilogue as a pass of its own, after stock's convolution or the
// general kernel.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/volume.h"
#include "cuda/runtime/launch.cuh"

namespace tpe::cuda {
namespace {

// A channel's elements come in stretches of `stretch`, which is 1 in a channels-last tensor.
template <class S, int kWidth>
__global__ void __launch_bounds__(kThreads, 4)
    finish_kernel(const __grid_constant__ Writer<S> writer, int count, const Divider<int> stretch,
                  const Divider<int> channels) {
  const int offset = thread_index<int>() * kWidth;
  if (offset >= count) return;
  const auto stored = *reinterpret_cast<const Pack<S, kWidth>*>(writer.target + offset);
  Pack<float, kWidth> sums;
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    int rest = offset + e;
    stretch.pop(rest);
    const Affine affine = writer.affine(channels.pop(rest));
    sums.at[e] = to_sum(stored.at[e]) * affine.factor + affine.addend;
  }
  writer.put(offset, sums);
}

__device__ float value_of(const cpu::Row& row, int channel, float otherwise) {
  if (!row.data) return otherwise;
  const Index at = channel * row.stride;
  if (row.number == Number::kFloat32) return static_cast<const float*>(row.data)[at];
  if (row.number == Number::kFloat64) return static_cast<const double*>(row.data)[at];
  if (row.number == Number::kBFloat16) return to_sum(static_cast<const BFloat16*>(row.data)[at]);
  return to_sum(static_cast<const Float16*>(row.data)[at]);
}

__global__ void __launch_bounds__(kThreads)
    fold_kernel(const __grid_constant__ cpu::Rows norm, int channels, float* __restrict__ rows) {
  const int channel = thread_index<int>();
  if (channel >= channels) return;
  float scale = value_of(norm.scale, channel, 1);
  if (norm.variance.data) {
    scale /= sqrtf(value_of(norm.variance, channel, 1) + static_cast<float>(norm.eps));
  }
  rows[channel] = scale;
  (rows + channels)[channel] = value_of(norm.shift, channel, 0) -
                               (norm.mean.data ? value_of(norm.mean, channel, 0) * scale : 0);
}

}  // namespace

void fold_norm(Context& context, const cpu::Rows& norm, Index channels, cpu::Epilogue& epilogue) {
  auto* const rows = static_cast<float*>(context.workspace(2 * channels * sizeof(float)));
  launch(context, fold_kernel, threads_for(channels), norm, static_cast<int>(channels), rows);
  epilogue.scale = rows, epilogue.shift = rows + channels;
}

void finish_target(Context& context, const ConvPlan& plan, const ConvData& data) {
  const bool to_y = plan.target == Target::kY;
  const Index count = element_count(plan, plan.target);
  const Divider<int> channels = plan.groups * (to_y ? plan.y_channels : plan.x_channels);
  const Divider<int> stretch = greater(to_y ? plan.y_channel_stride : plan.x_channel_stride, 1);
  with_narrow_number(plan.number, [&](auto zero) {
    using S = decltype(zero);
    const Writer<S> writer(plan, data);
    const int width = count % kStoreWidth == 0 && writer.can_store_packs() ? kStoreWidth : 1;
    launch(context, width > 1 ? finish_kernel<S, kStoreWidth> : finish_kernel<S, 1>,
           threads_for(count / width), writer, static_cast<int>(count), stretch, channels);
  });
}

}  // namespace tpe::cuda
