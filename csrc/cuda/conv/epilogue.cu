// The epilogue as a pass of its own, after stock's convolution or the general kernel.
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

}  // namespace

void finish_target(Context& context, const ConvPlan& plan, const ConvData& data) {
  const bool to_y = plan.target == Target::kY;
  const Index count = element_count(plan, plan.target);
  const Divider<int> channels = plan.groups * (to_y ? plan.out_channels : plan.in_channels);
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
