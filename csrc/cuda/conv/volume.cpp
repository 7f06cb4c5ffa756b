#include "cuda/conv/volume.h"

#include <algorithm>

#include "cuda/runtime/index.h"

namespace tpe::cuda {

Index element_count(const ConvPlan& plan, Target tensor) {
  return plan.groups * (tensor == Target::kY ? plan.y_channels * plan.total(&ConvAxis::y_size)
                        : tensor == Target::kX
                            ? plan.x_channels * plan.total(&ConvAxis::x_size)
                            : plan.x_channels * plan.y_channels * plan.total(&ConvAxis::kernel));
}

std::optional<Volume> as_volume(const ConvPlan& plan) {
  const int missing = kVolumeAxes + 1 - plan.rank;
  if (missing < 0) return std::nullopt;
  Volume volume{plan};
  volume.rank = kVolumeAxes + 1;
  std::copy(plan.axes + 1, plan.axes + plan.rank, volume.axes + 1 + missing);
  std::fill_n(volume.axes + 1, missing, ConvAxis{1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 1, Mode::kConstant});

  const Index in = plan.groups * plan.x_channels, out = plan.groups * plan.y_channels;
  Index x_span = (in - 1) * plan.x_channel_stride, y_span = (out - 1) * plan.y_channel_stride;
  Index w_span = (in - 1) * plan.w_x_stride + (plan.y_channels - 1) * plan.w_y_stride;
  double positions = 1;
  for (int a = 0; a < volume.rank; ++a) {
    ConvAxis& axis = volume.axes[a];
    // A single input has no use for its stride. This one gives each output a single tap.
    if (axis.x_size == 1 && axis.mode == Mode::kConstant) {
      axis.stride = axis.dilation == 1 ? axis.kernel : 1;
    }
    if (std::max({axis.x_size * axis.stride, axis.y_extent, axis.y_size, axis.reach(),
                  std::abs(axis.offset), std::abs(axis.y_before)}) >= kMaxCoordinate32) {
      return std::nullopt;
    }
    for (const auto& [begin, end, size, stride, mode] : {x_window(axis), y_window(axis)}) {
      if (begin == end || !folds_once(mode, size, begin, end)) return std::nullopt;
    }
    positions *= axis.end - axis.begin;
    x_span += (axis.x_size - 1) * axis.x_stride;
    y_span += (axis.y_size - 1) * axis.y_stride;
    w_span += (axis.kernel - 1) * axis.w_stride;
  }
  const Index largest = std::max({x_span, y_span, w_span, plan.biased_channels() * plan.bias_stride,
                                  element_count(plan, Target::kX), element_count(plan, Target::kY),
                                  element_count(plan, Target::kW)});
  if (largest >= kMaxCount32 || positions >= kMaxCount32) return std::nullopt;
  return volume;
}

}  // namespace tpe::cuda
