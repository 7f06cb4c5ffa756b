#include "cuda/conv/gather.h"

namespace tpe::cuda {
namespace {

// A tile overhangs its axis by up to some thousands of strides, and those positions must fit an
// int.
constexpr Index kMaxStride = 1 << 10;

GatherAxis gather_axis(const ConvAxis& from, Target target) {
  const bool to_y = target == Target::kY;
  // Towards w, the modes of a transposed layer extend the positions of x.
  const Index first = to_y ? 0 : from.begin;
  GatherAxis axis;
  axis.source = to_y ? x_window(from) : y_window(from);
  axis.size = to_y ? from.y_extent : from.end - from.begin;
  axis.scale = to_y ? 1 : from.stride;
  axis.phases = to_y ? from.stride : 1;
  axis.shift = floor_mod(from.offset, axis.phases.value);
  axis.count = ceil_div(axis.size + axis.shift, axis.phases.value);
  axis.kernel = from.kernel;
  axis.taps = ceil_div(from.kernel, axis.phases.value);
  axis.step = from.dilation;
  // Towards y the taps are taken backwards, so that the source is always read forwards.
  axis.first_tap = to_y ? (axis.taps - 1) * from.stride : 0;
  axis.tap_step = to_y ? -from.stride : 1;
  axis.origin = to_y ? floor_div(from.offset, from.stride) - (axis.taps - 1) * from.dilation
                     : first * from.stride - from.y_before - from.offset;
  axis.target_stride = to_y ? from.y_stride : from.x_stride;
  axis.w_stride = from.w_stride;
  return axis;
}

}  // namespace

std::optional<Gather> as_gather(const Volume& plan) {
  const bool to_y = plan.target == Target::kY;
  Gather gather;
  for (int a = 0; a < kGatherAxes; ++a) {
    const ConvAxis& axis = plan.axes[a];
    if (axis.stride > kMaxStride || (to_y && axis.stride > 1 && axis.dilation > 1)) return {};
    gather.axes[a] = gather_axis(axis, plan.target);
  }
  const auto assign = [&](int& source, int& target, Index of_x, Index of_y) {
    source = to_y ? of_x : of_y;
    target = to_y ? of_y : of_x;
  };
  gather.groups = plan.groups;
  assign(gather.sources, gather.targets, plan.x_channels, plan.y_channels);
  assign(gather.source_channel_stride, gather.target_channel_stride, plan.x_channel_stride,
         plan.y_channel_stride);
  assign(gather.w_source_stride, gather.w_target_stride, plan.w_x_stride, plan.w_y_stride);
  gather.w_group_stride = plan.groups > 1 ? plan.x_channels * plan.w_x_stride : 0;
  return gather;
}

BoxShape box_shape(const GatherAxis& axis, Index tile, Index taps) {
  const Index reach = (taps - 1) * axis.step, scale = axis.scale.value;
  const BoxShape halo{lesser(scale, reach + 1), tile + reach / scale, true};
  return halo.slots() <= taps * tile ? halo : BoxShape{taps, tile, false};
}

}  // namespace tpe::cuda
