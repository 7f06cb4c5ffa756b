#include "cuda/volume.h"

#include <algorithm>

#include "cuda/index.h"

namespace tpe::cuda {

bool Volume::extends() const {
  return std::any_of(axes, axes + rank, [](const ConvAxis& a) {
    return a.mode != Mode::kConstant || a.y_mode != Mode::kConstant;
  });
}

Index element_count(const ConvPlan& plan, Target tensor) {
  return plan.groups * (tensor == Target::kY ? plan.out_channels * plan.total(&ConvAxis::y_size)
                        : tensor == Target::kX
                            ? plan.in_channels * plan.total(&ConvAxis::in_size)
                            : plan.in_channels * plan.out_channels * plan.total(&ConvAxis::kernel));
}

std::optional<Volume> as_volume(const ConvPlan& plan) {
  const int missing = kVolumeAxes + 1 - plan.rank;
  if (missing < 0) return std::nullopt;
  Volume volume{plan};
  volume.rank = kVolumeAxes + 1;
  std::copy(plan.axes + 1, plan.axes + plan.rank, volume.axes + 1 + missing);
  std::fill_n(volume.axes + 1, missing, ConvAxis{1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 1, Mode::kConstant});

  const Index in = plan.groups * plan.in_channels, out = plan.groups * plan.out_channels;
  Index x_span = (in - 1) * plan.x_channel_stride, y_span = (out - 1) * plan.y_channel_stride;
  Index w_span = (in - 1) * plan.w_in_stride + (plan.out_channels - 1) * plan.w_out_stride;
  double positions = 1;
  for (int a = 0; a < volume.rank; ++a) {
    ConvAxis& axis = volume.axes[a];
    // A single input has no use for its stride. This one gives each output a single tap.
    if (axis.in_size == 1 && axis.mode == Mode::kConstant) {
      axis.stride = axis.dilation == 1 ? axis.kernel : 1;
    }
    if (std::max({axis.in_size * axis.stride, axis.out_size, axis.y_size, axis.reach(),
                  std::abs(axis.offset), std::abs(axis.y_before)}) >= kMaxCoordinate32) {
      return std::nullopt;
    }
    for (const auto& [begin, end, size, stride, mode] : {x_window(axis), y_window(axis)}) {
      if (begin == end || !folds_once(mode, size, begin, end)) return std::nullopt;
    }
    positions *= axis.end - axis.begin;
    x_span += (axis.in_size - 1) * axis.x_stride;
    y_span += (axis.y_size - 1) * axis.y_stride;
    w_span += (axis.kernel - 1) * axis.w_stride;
  }
  const Index largest = std::max({x_span, y_span, w_span, plan.biased_channels() * plan.bias_stride,
                                  element_count(plan, Target::kX), element_count(plan, Target::kY),
                                  element_count(plan, Target::kW)});
  if (largest >= kMaxCount32 || positions >= kMaxCount32) return std::nullopt;
  return volume;
}

bool can_gather(const Volume& plan) {
  if (plan.target != Target::kY) return plan.target == Target::kX;
  return std::none_of(plan.axes, plan.axes + plan.rank,
                      [](const ConvAxis& axis) { return axis.stride > 1 && axis.dilation > 1; });
}

Gather as_gather(const Volume& plan, const ConvData& data) {
  const bool to_y = plan.target == Target::kY;
  Gather gather;
  for (int a = 0; a < kVolumeAxes; ++a) {
    const ConvAxis& axis = plan.spatial(a);
    gather.axes[a] = {
        .size = to_y ? axis.out_size : axis.in_size,
        .scale = to_y ? 1 : axis.stride,
        .shift = to_y ? floor_mod(axis.offset, axis.stride) : 0,
        .phases = to_y ? axis.stride : 1,
        .kernel = axis.kernel,
        .origin = to_y ? floor_div(axis.offset, axis.stride) : -axis.y_before - axis.offset,
        .step = to_y ? -axis.dilation : axis.dilation,
        .source = to_y ? x_window(axis) : y_window(axis),
        .target_stride = to_y ? axis.y_stride : axis.x_stride,
        .w_stride = axis.w_stride};
  }
  const auto assign = [&](Index& source, Index& target, Index of_x, Index of_y) {
    source = to_y ? of_x : of_y;
    target = to_y ? of_y : of_x;
  };
  assign(gather.sources, gather.targets, plan.in_channels, plan.out_channels);
  assign(gather.source_batch_stride, gather.target_batch_stride, plan.batch().x_stride,
         plan.batch().y_stride);
  assign(gather.source_channel_stride, gather.target_channel_stride, plan.x_channel_stride,
         plan.y_channel_stride);
  assign(gather.w_source_stride, gather.w_target_stride, plan.w_in_stride, plan.w_out_stride);
  gather.w_group_stride = plan.in_channels * plan.w_in_stride;
  gather.source = to_y ? data.x : data.y;
  gather.target = to_y ? data.y : data.x;
  gather.bias = data.bias;
  return gather;
}

}  // namespace tpe::cuda
