#include "cpu/conv/trim.h"

#include "cpu/conv/finite.h"
#include "cpu/conv/machine.h"

namespace tpe::cpu {
namespace {

// The elements in a frame of one channel of y, or 0 unless they lie side by side.
Index frame_size(const ConvPlan& plan) {
  Index size = 1;
  for (int a = plan.rank - 1; a > 1; size *= plan.axes[a--].y_size) {
    if (plan.axes[a].y_stride != size) return 0;
  }
  return size;
}

bool is_zero_frame(const ConvPlan& plan, const void* y, Index frame) {
  const Index size = size_of(plan.number), bytes = frame_size(plan) * size;
  for (Index n = 0; n < plan.axes[0].y_size; ++n) {
    for (Index c = 0; c < plan.groups * plan.y_channels; ++c) {
      const Index at =
          n * plan.axes[0].y_stride + c * plan.y_channel_stride + frame * plan.axes[1].y_stride;
      const char* start = static_cast<const char*>(y) + at * size;
      if (*start != 0 || std::memcmp(start, start + 1, bytes - 1) != 0) return false;
    }
  }
  return true;
}

bool view_as_frames(ConvPlan& plan) {
  ConvAxis& axis = plan.axes[plan.rank - 1];
  const Index stride = axis.stride;
  if (plan.groups * plan.y_channels > 1 || stride < machine::kLeastFrame || axis.dilation > 1 ||
      axis.y_mode != Mode::kConstant || axis.kernel % stride || axis.offset % stride ||
      axis.y_extent % stride ||
      plan.total(&ConvAxis::x_size) <= machine::overlap_add::kFewPositions) {
    return false;
  }
  plan.y_channels = stride, plan.y_channel_stride = axis.y_stride, plan.w_y_stride = axis.w_stride;
  if (plan.transposed) plan.bias_stride = 0;
  axis.stride = 1, axis.kernel /= stride, axis.offset /= stride,
  axis.y_size = axis.y_extent /= stride;
  axis.y_stride *= stride, axis.w_stride *= stride;
  return true;
}

}  // namespace

Trimmed::Trimmed(const ConvPlan& whole) : plan(whole) {
  for (int a = 1; a < plan.rank && plan.target != Target::kW; ++a) {
    ConvAxis& axis = plan.axes[a];
    const Index lowest = axis.begin * axis.stride - axis.offset;
    const Index highest = (axis.end - 1) * axis.stride - axis.offset;
    const Index first = greater(ceil_div(-highest, axis.dilation), 0);
    const Index end = lesser(ceil_div(axis.y_extent - lowest, axis.dilation), axis.kernel);
    if (first >= end || end - first == axis.kernel) continue;
    has_fewer_taps = true;
    first_weight += first * axis.w_stride;
    axis.offset -= first * axis.dilation;
    axis.kernel = end - first;
    if (axis.kernel == 1) axis.dilation = 1;
  }
  // With few positions the time is in reading the weight, which is fastest as a whole.
  if (has_fewer_taps && plan.total(&ConvAxis::x_size) <= machine::overlap_add::kFewPositions &&
      plan.total(&ConvAxis::kernel) > machine::kTrimmedShare * whole.total(&ConvAxis::kernel)) {
    plan = whole, first_weight = 0, has_fewer_taps = false;
  }
  has_frames = view_as_frames(plan);
}

ConvPlan flattened(ConvPlan plan, int first) {
  for (; plan.rank - 1 > first; --plan.rank) {
    ConvAxis &outer = plan.axes[plan.rank - 2], &inner = plan.axes[plan.rank - 1];
    if (!passes_through(outer) || !passes_through(inner)) break;
    if (inner.x_size == 1) continue;
    if (outer.x_size > 1 && (outer.x_stride != inner.x_size * inner.x_stride ||
                             outer.y_stride != inner.x_size * inner.y_stride)) {
      break;
    }
    const Index size = outer.x_size * inner.x_size;
    outer = {size, size, 1, 1, 1, 0, inner.x_stride, inner.y_stride, 1, 0, size, Mode::kConstant};
  }
  return plan;
}

std::optional<std::pair<ConvPlan, ConvData>> without_zero_frames(const ConvPlan& plan,
                                                                 const ConvData& data) {
  if (plan.transposed || plan.target != Target::kX || plan.rank < 4) return {};
  const ConvAxis& time = plan.axes[1];
  if (time.y_mode != Mode::kConstant || frame_size(plan) == 0) return {};
  Index frames = 0;
  while (frames + 1 < lesser(time.reach(), time.y_size) && is_zero_frame(plan, data.y, frames)) {
    ++frames;
  }
  if (frames == 0) return {};
  std::pair<ConvPlan, ConvData> call{plan, data};
  ConvAxis& axis = call.first.axes[1];
  axis.offset += frames, axis.y_size = axis.y_extent -= frames;
  call.second.y = static_cast<char*>(data.y) + frames * time.y_stride * size_of(plan.number);
  // A zero of the input still turns a weight that is not finite into NaN.
  if (Trimmed(call.first).plan.axes[1].kernel == time.kernel || !is_weight_finite(plan, data))
    return {};
  return call;
}

}  // namespace tpe::cpu
