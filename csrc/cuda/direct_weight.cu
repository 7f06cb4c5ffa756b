// Weight gradients of depthwise layers and small groups. A team of threads sums `kTaps`
// neighbouring taps of one pair of channels, which share each load of x. A term of that sum is
// `kRun` positions of one row, which share the work of finding the row.
#include "cuda/algorithms.h"
#include "cuda/reduce.cuh"

namespace tpe::cuda {
namespace {

struct Axis {
  Divider<int> terms, taps;  // On the last axis, these count runs of positions and of taps.
  Fold<int> fold;            // Of y if `kExtendsY` is set, and otherwise of x.
  int begin, end, stride, dilation, offset, y_size;
  Offset x_stride, y_stride, w_stride;

  template <bool kExtendsY>
  __device__ int x_index(int i) const {
    return kExtendsY ? i : fold(i);
  }
  // Outside [0, y_size) where the tap meets a zero.
  template <bool kExtendsY>
  __device__ int y_index(int i, int tap) const {
    const int position = i * stride + tap * dilation - offset;
    return kExtendsY ? fold(position) : position;
  }
};

struct DirectWeight {
  Axis axes[kVolumeAxes];
  // One of the two counts the pairs of channels, and the other is 1.
  Divider<int> inner_pairs, outer_pairs;
  Divider<int> in_channels, out_channels;
  int items, terms, last_kernel;
  Offset x_batch_stride, y_batch_stride, x_channel_stride, y_channel_stride, w_in_stride,
      w_out_stride;
};

template <class S, int kTaps, int kRun, bool kExtendsY>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 8 || kExtendsY ? 2 : 3)
    direct_weight_kernel(const __grid_constant__ DirectWeight plan, const Teams teams,
                         const S* __restrict__ x, const S* __restrict__ y, const Output<S> w) {
  const bool active = teams.item() < plan.items;
  int rest = active ? teams.item() : 0;
  int in = plan.inner_pairs.pop(rest), tap[kVolumeAxes];
  Offset w_offset = 0;
#pragma unroll
  for (int a = kVolumeAxes - 1; a >= 0; --a) {
    tap[a] = plan.axes[a].taps.pop(rest) * (a == 2 ? kTaps : 1);
    w_offset += tap[a] * plan.axes[a].w_stride;
  }
  in += plan.outer_pairs.pop(rest);
  const int out = plan.out_channels.pop(in);
  int group = in;
  plan.in_channels.pop(group);
  w_offset += in * plan.w_in_stride + out * plan.w_out_stride;
  const Offset y_channel = (group * plan.out_channels.value + out) * plan.y_channel_stride;

  const Axis& last = plan.axes[2];
  Sum<S> sums[kTaps] = {};
#pragma unroll 1
  for (int term = active ? teams.first_term() : plan.terms; term < plan.terms;
       term += teams.term_step()) {
    int batch = term;
    const int first = last.terms.pop(batch) + last.begin;
    Offset x_row = in * plan.x_channel_stride, y_row = y_channel;
    bool row_lives = true;
#pragma unroll
    for (int a = 1; a >= 0; --a) {
      const Axis& axis = plan.axes[a];
      const int i = axis.terms.pop(batch) + axis.begin;
      const int o = axis.y_index<kExtendsY>(i, tap[a]);
      row_lives &= within(o, axis.y_size);
      x_row += axis.x_index<kExtendsY>(i) * axis.x_stride;
      y_row += o * axis.y_stride;
    }
    if (!row_lives) continue;
    x_row += batch * plan.x_batch_stride;
    y_row += batch * plan.y_batch_stride;
#pragma unroll
    for (int p = 0; p < kRun; ++p) {
      // A position past the end reads the first one's x, and reaches no output.
      const int next = first + p * last.terms.value, i = next < last.end ? next : first;
      const int size = next < last.end ? last.y_size : 0;
      const Sum<S> factor = x ? to_sum(x[x_row + last.x_index<kExtendsY>(i) * last.x_stride]) : 1;
#pragma unroll
      for (int r = 0; r < kTaps; ++r) {  // Taps past the kernel are summed, but not stored.
        const int o = last.y_index<kExtendsY>(i, tap[2] + r);
        add_if(within(o, size), factor, y, y_row + o * last.y_stride, sums[r]);
      }
    }
  }

  if (!teams.reduce(sums) || !active) return;
#pragma unroll
  for (int r = 0; r < kTaps; ++r) {
    if (tap[2] + r < plan.last_kernel) w.put(w_offset + r * last.w_stride, sums[r]);
  }
}

template <int kTaps, int kRun>
void run(Context& context, const Volume& volume, const ConvData& data) {
  const Index pairs = volume.groups * volume.in_channels * volume.out_channels;
  const bool extends_y = !volume.transposed && volume.extends();
  DirectWeight plan;
  plan.items = pairs;
  plan.terms = volume.batch().in_size;
  for (int a = 0; a < kVolumeAxes; ++a) {
    const ConvAxis& from = volume.spatial(a);
    Axis& axis = plan.axes[a];
    axis.terms = ceil_div(from.end - from.begin, a == 2 ? kRun : 1);
    axis.taps = ceil_div(from.kernel, a == 2 ? kTaps : 1);
    const Window extended = extends_y ? y_window(from) : x_window(from);
    axis.fold = {extended.mode, extended.size};
    axis.begin = from.begin;
    axis.end = from.end;
    axis.stride = from.stride;
    axis.dilation = from.dilation;
    axis.offset = from.offset + from.y_before;
    axis.y_size = from.y_size;
    axis.x_stride = from.x_stride;
    axis.y_stride = from.y_stride;
    axis.w_stride = from.w_stride;
    plan.items *= axis.taps.value;
    plan.terms *= axis.terms.value;
  }
  const bool channels_last = volume.y_channel_stride == 1;
  plan.inner_pairs = channels_last ? pairs : 1;
  plan.outer_pairs = channels_last ? 1 : pairs;
  plan.in_channels = volume.in_channels;
  plan.out_channels = volume.out_channels;
  plan.last_kernel = volume.spatial(2).kernel;
  plan.x_batch_stride = volume.batch().x_stride;
  plan.y_batch_stride = volume.batch().y_stride;
  plan.x_channel_stride = volume.x_channel_stride;
  plan.y_channel_stride = volume.y_channel_stride;
  plan.w_in_stride = volume.w_in_stride;
  plan.w_out_stride = volume.w_out_stride;

  const Teams teams(plan.items, plan.terms, !channels_last);
  with_output(context, volume.number, data.w, element_count(volume, Target::kW), teams.splits,
              [&](auto zero, auto w) {
                using S = decltype(zero);
                launch(context,
                       extends_y ? direct_weight_kernel<S, kTaps, kRun, true>
                                 : direct_weight_kernel<S, kTaps, kRun, false>,
                       teams.grid<Sum<S>, kTaps>(), plan, teams, static_cast<const S*>(data.x),
                       static_cast<const S*>(data.y), w);
              });
}

}  // namespace

void direct_weight(Context& context, const Volume& volume, const ConvData& data) {
  (volume.spatial(2).kernel == 1 ? run<1, 8> : run<4, 4>)(context, volume, data);
}

}  // namespace tpe::cuda
