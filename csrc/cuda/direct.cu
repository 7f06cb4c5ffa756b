// The sums towards x and y for depthwise layers and small groups, which memory bounds. Threads
// lie in the order of the target's memory, so both layouts are coalesced. Each computes several
// outputs of one row that have the same phase, and so share their tap loops and weights.
#include "cuda/algorithms.h"
#include "cuda/device.cuh"

namespace tpe::cuda {
namespace {

constexpr int kOutputs = 8;

// A `GatherAxis`, with source positions counted from its `begin`.
struct Axis {
  Divider<int> threads, phases;
  Fold<int> fold;
  int scale, shift, kernel, origin, step, begin, extent;
  Offset source_stride, target_stride, w_stride;

  template <bool kExtends>
  __device__ Offset source_offset(int position) const {
    return (kExtends ? fold(position + begin) : position) * source_stride;
  }
};

struct Direct {
  Axis axes[kVolumeAxes];
  // One of the two counts the channels, and the other is 1.
  Divider<int> inner_channels, outer_channels;
  Divider<int> targets;
  int thread_count, sources;
  // A thread's outputs are `spacing` apart in a row of `length`, and their sources `advance` apart.
  int length, spacing, advance;
  Offset source_batch_stride, target_batch_stride, source_channel_stride, target_channel_stride;
  Offset w_group_stride, w_source_stride, w_target_stride, bias_stride;
};

// Adds the taps of the weights at `taps` times the source row at `row`.
template <class S, bool kExtends>
__device__ void add_row(const Direct& plan, int phase, int start, const S* __restrict__ source,
                        Offset row, const S* __restrict__ w, Offset taps,
                        Sum<S> (&sums)[kOutputs]) {
  const Axis& axis = plan.axes[2];
#pragma unroll 1
  for (int k = phase, first = start; k < axis.kernel; k += axis.phases.value, first += axis.step) {
    const Sum<S> weight = to_sum(w[taps + k * axis.w_stride]);
#pragma unroll
    for (int r = 0; r < kOutputs; ++r) {
      const int position = first + r * plan.advance;
      add_if(within(position, axis.extent), weight, source,
             row + axis.source_offset<kExtends>(position), sums[r]);
    }
  }
}

template <class S, bool kExtends>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 8 ? 2
                                            : kExtends     ? 3
                                                           : 4)
    direct_kernel(const __grid_constant__ Direct plan, const S* __restrict__ source,
                  const S* __restrict__ w, const S* __restrict__ bias, S* __restrict__ target) {
  int rest = thread_index<int>();
  if (rest >= plan.thread_count) return;
  int channel = plan.inner_channels.pop(rest);
  Offset offset = 0;
  int output[kVolumeAxes], phase[kVolumeAxes], start[kVolumeAxes];
#pragma unroll
  for (int a = kVolumeAxes - 1; a >= 0; --a) {
    const Axis& axis = plan.axes[a];
    output[a] = axis.threads.pop(rest);
    offset += output[a] * axis.target_stride;
    start[a] = output[a] * axis.scale + axis.shift;
    phase[a] = axis.phases.pop(start[a]);
    start[a] += axis.origin;
  }
  channel += plan.outer_channels.pop(rest);
  int group = channel;
  const int member = plan.targets.pop(group);
  offset += rest * plan.target_batch_stride + channel * plan.target_channel_stride;
  const Offset rows =
      rest * plan.source_batch_stride + group * plan.sources * plan.source_channel_stride;
  const Offset weights = group * plan.w_group_stride + member * plan.w_target_stride;

  Sum<S> sums[kOutputs];
  const Sum<S> initial = bias ? to_sum(bias[channel * plan.bias_stride]) : 0;
#pragma unroll
  for (int r = 0; r < kOutputs; ++r) sums[r] = initial;

  const Axis &d = plan.axes[0], &h = plan.axes[1];
#pragma unroll 1
  for (int kd = phase[0], pd = start[0]; kd < d.kernel; kd += d.phases.value, pd += d.step) {
    if (!within(pd, d.extent)) continue;
#pragma unroll 1
    for (int kh = phase[1], ph = start[1]; kh < h.kernel; kh += h.phases.value, ph += h.step) {
      if (!within(ph, h.extent)) continue;
      const Offset row = rows + d.source_offset<kExtends>(pd) + h.source_offset<kExtends>(ph);
      const Offset taps = weights + kd * d.w_stride + kh * h.w_stride;
#pragma unroll 1
      for (int c = 0; c < plan.sources; ++c) {
        add_row<S, kExtends>(plan, phase[2], start[2], source, row + c * plan.source_channel_stride,
                             w, taps + c * plan.w_source_stride, sums);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kOutputs; ++r) {
    if (output[2] + r * plan.spacing < plan.length) {
      target[offset + r * plan.spacing * plan.axes[2].target_stride] = from_sum<S>(sums[r]);
    }
  }
}

}  // namespace

void direct(Context& context, const Volume& volume, const ConvData& data) {
  const Gather gather = as_gather(volume, data);
  const GatherAxis& last = gather.axes[kVolumeAxes - 1];
  const Index channels = volume.groups * gather.targets;
  Direct plan;
  plan.length = last.size;
  plan.spacing = round_up(ceil_div(last.size, kOutputs), last.phases);
  plan.advance = plan.spacing / last.phases * last.scale;
  plan.thread_count = volume.batch().in_size * channels;
  for (int a = 0; a < kVolumeAxes; ++a) {
    const GatherAxis& from = gather.axes[a];
    Axis& axis = plan.axes[a];
    axis.threads = &from == &last ? lesser(plan.spacing, from.size) : from.size;
    axis.phases = from.phases;
    axis.fold = {from.source.mode, from.source.size};
    axis.scale = from.scale;
    axis.shift = from.shift;
    axis.kernel = from.kernel;
    axis.origin = from.origin - from.source.begin;
    axis.step = from.step;
    axis.begin = from.source.begin;
    axis.extent = from.source.end - from.source.begin;
    axis.source_stride = from.source.stride;
    axis.target_stride = from.target_stride;
    axis.w_stride = from.w_stride;
    plan.thread_count *= axis.threads.value;
  }
  const bool channels_last = gather.target_channel_stride == 1;
  plan.inner_channels = channels_last ? channels : 1;
  plan.outer_channels = channels_last ? 1 : channels;
  plan.targets = gather.targets;
  plan.sources = gather.sources;
  plan.source_batch_stride = gather.source_batch_stride;
  plan.target_batch_stride = gather.target_batch_stride;
  plan.source_channel_stride = gather.source_channel_stride;
  plan.target_channel_stride = gather.target_channel_stride;
  plan.w_group_stride = gather.w_group_stride;
  plan.w_source_stride = gather.w_source_stride;
  plan.w_target_stride = gather.w_target_stride;
  plan.bias_stride = volume.bias_stride;

  with_number(volume.number, [&](auto zero) {
    using S = decltype(zero);
    launch(context, volume.extends() ? direct_kernel<S, true> : direct_kernel<S, false>,
           threads_for(plan.thread_count), plan, static_cast<const S*>(gather.source),
           static_cast<const S*>(data.w), static_cast<const S*>(gather.bias),
           static_cast<S*>(gather.target));
  });
}

}  // namespace tpe::cuda
