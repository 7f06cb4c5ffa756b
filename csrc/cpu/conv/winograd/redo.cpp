// Sums a weight gradient again for the channels that failed the audit. They are gathered into a
// tensor of their own, so that the other operand is staged only once for all of them.
#include "cpu/conv/algorithm.h"
#include "cpu/conv/winograd/audit.h"

namespace tpe::cpu::winograd {
namespace {

template <class S>
bool redo(const ConvPlan& whole, const ConvData& data, bool of_x, const Indices& channels) {
  const Index count = channels.size();
  const auto size = of_x ? &ConvAxis::x_size : &ConvAxis::y_size;
  const auto stride = of_x ? &ConvAxis::x_stride : &ConvAxis::y_stride;
  const auto channel_stride = of_x ? &ConvPlan::x_channel_stride : &ConvPlan::y_channel_stride;

  ConvPlan part = whole;
  (of_x ? part.x_channels : part.y_channels) = count;
  Extents sizes{}, strides{}, kernel{};
  for (int a = 0; a < whole.rank; ++a) {
    const ConvAxis& axis = whole.axes[a];
    sizes[a] = axis.*size, strides[a] = axis.*stride, kernel[a] = axis.kernel;
  }
  const Extents dense = pitches(whole.rank, sizes, 1), tap_steps = pitches(whole.rank, kernel, 1);
  for (int a = 0; a < whole.rank; ++a) {
    part.axes[a].*stride = dense[a], part.axes[a].w_stride = tap_steps[a];
  }
  const Indices taps = tap_offsets(whole);
  const Index plane = part.*channel_stride = whole.total(size);
  part.w_y_stride = taps.size(), part.w_x_stride = part.y_channels * taps.size();

  const PhaseSplits phases(part);
  const std::optional<Schedule> schedule = schedule_phase_gemm({part, phases, nullptr, false});
  if (!schedule) return false;
  const Scratch<S> gathered(count * plane), sums(part.x_channels * part.w_x_stride);
  parallel(count, threads_for(1.0 * count * plane), [&](Index begin, Index end) {
    const S* const from = static_cast<const S*>(of_x ? data.x : data.y);
    for (Index c = begin; c < end; ++c) {
      for_each_index(whole.rank, sizes.data(), dense.data(), strides.data(), c * plane,
                     channels[c] * whole.*channel_stride,
                     [&](Index to, Index at) { gathered.get()[to] = from[at]; });
    }
  });
  schedule->run({of_x ? gathered.get() : data.x, sums.get(), of_x ? data.y : gathered.get()});

  const S* sum = sums.get();
  for (Index in = 0; in < part.x_channels; ++in) {
    for (Index out = 0; out < part.y_channels; ++out) {
      S* const to = static_cast<S*>(data.w) + (of_x ? channels[in] : in) * whole.w_x_stride +
                    (of_x ? out : channels[out]) * whole.w_y_stride;
      for (Index tap : taps) to[tap] = *sum++;
    }
  }
  return true;
}

}  // namespace

bool redo_channels(const ConvPlan& plan, const ConvData& data, const Indices& of_x,
                   const Indices& of_y) {
  constexpr double kMostRedone = 0.6;
  if (of_x.empty() && of_y.empty()) return true;
  const double share = 1.0 * of_x.size() / plan.x_channels + 1.0 * of_y.size() / plan.y_channels;
  bool done = plan.groups == 1 && share <= kMostRedone;
  with_number(plan.number, [&](auto zero) {
    using S = decltype(zero);
    done = done && (of_x.empty() || redo<S>(plan, data, true, of_x)) &&
           (of_y.empty() || redo<S>(plan, data, false, of_y));
  });
  return done;
}

}  // namespace tpe::cpu::winograd
