#include "cpu/conv/trim.h"

#include "cpu/conv/machine.h"
#include "cpu/runtime/threads.h"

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
  const Index channels = plan.groups * plan.y_channels, planes = plan.axes[0].y_size * channels;
  const auto is_zero = [&](Index plane) {
    const Index at = plane / channels * plan.axes[0].y_stride +
                     plane % channels * plan.y_channel_stride + frame * plan.axes[1].y_stride;
    const char* start = static_cast<const char*>(y) + at * size;
    return *start == 0 && std::memcmp(start, start + 1, bytes - 1) == 0;
  };
  if (!is_zero(0)) return false;
  std::atomic<bool> zero{true};
  parallel(planes, threads_for(machine::kFarByteCycles * planes * bytes),
           [&](Index begin, Index end) {
             for (Index plane = begin; plane < end && zero; ++plane) {
               if (!is_zero(plane)) zero = false;
             }
           });
  return zero;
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
  Index first_tap = 0, last_tap = 0;
  for (int a = 1; a < plan.rank && plan.target != Target::kW; ++a) {
    ConvAxis& axis = plan.axes[a];
    const Index lowest = axis.begin * axis.stride - axis.offset;
    const Index highest = (axis.end - 1) * axis.stride - axis.offset;
    const Index first = greater(ceil_div(-highest, axis.dilation), 0);
    const Index end = lesser(ceil_div(axis.y_extent - lowest, axis.dilation), axis.kernel);
    const bool is_whole = first >= end || end - first == axis.kernel;
    first_tap = first_tap * axis.kernel + (is_whole ? 0 : first);
    last_tap = last_tap * axis.kernel + (is_whole ? axis.kernel : end) - 1;
    if (is_whole) continue;
    first_weight += first * axis.w_stride;
    axis.offset -= first * axis.dilation;
    axis.kernel = end - first;
    if (axis.kernel == 1) axis.dilation = 1;
  }
  // With few positions the time is in reading the weight, which is fastest as a whole.
  const Index taps = plan.total(&ConvAxis::kernel), all_taps = whole.total(&ConvAxis::kernel);
  if (taps < all_taps && plan.total(&ConvAxis::x_size) <= machine::overlap_add::kFewPositions &&
      taps > machine::kTrimmedShare * all_taps) {
    plan = whole, first_weight = 0;
  } else if (taps < all_taps) {
    kept_taps = {first_tap + 1, last_tap + 1};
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

Index zero_frames(const ConvPlan& plan, const void* y) {
  if (plan.transposed || plan.target != Target::kX || plan.rank < 4) return 0;
  const ConvAxis& time = plan.axes[1];
  if (time.y_mode != Mode::kConstant || time.offset < 0 || frame_size(plan) == 0) return 0;
  Index frames = 0;
  while (frames + 1 < lesser(time.reach(), time.y_size) && is_zero_frame(plan, y, frames)) ++frames;
  if (frames == 0) return 0;
  const ConvPlan shorter =
      without_frames(plan, {nullptr, nullptr, const_cast<void*>(y)}, frames).first;
  return Trimmed(shorter).plan.axes[1].kernel < time.kernel ? frames : 0;
}

std::pair<ConvPlan, ConvData> without_frames(ConvPlan plan, ConvData data, Index frames) {
  ConvAxis& time = plan.axes[1];
  time.offset += frames, time.y_size = time.y_extent -= frames;
  data.y = static_cast<char*>(data.y) + frames * time.y_stride * size_of(plan.number);
  return {plan, data};
}

}  // namespace tpe::cpu
