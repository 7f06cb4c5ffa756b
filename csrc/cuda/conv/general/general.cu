// The six convolution operators for any rank, geometry and size, with 64-bit indices. Each sum
// runs over its live terms only, which on each axis are an arithmetic progression.
#include <numeric>

#include "cuda/conv/table.h"
#include "cuda/conv/volume.h"
#include "cuda/runtime/reduce.cuh"

namespace tpe::cuda {
namespace {

struct General {
  ConvPlan plan;
  Index count;
  // Among the taps that reach one output, neighbours are this far apart.
  Index tap_steps[kMaxConvAxes];
};

// The terms on one axis: (i, k) + j * (i_step, k_step) for j < count.
struct Terms {
  Index i, k, i_step, k_step, count;
};

// The j in [begin, end) for which 0 <= base + j * step < limit.
__device__ Progression solve(Index base, Index step, Index limit, Index begin, Index end) {
  const Index first = greater(ceil_div(-base, step), begin);
  return {first, 1, greater(lesser(ceil_div(limit - base, step), end) - first, 0)};
}

// The terms of index `at` along axis `a` of the target.
__device__ Terms terms_of(const General& general, int a, Index at) {
  const ConvAxis& axis = general.plan.axes[a];
  const Index stride = axis.stride, dilation = axis.dilation;
  if (general.plan.target == Target::kW) {
    const Progression i =
        solve(at * dilation - axis.offset, stride, axis.y_extent, axis.begin, axis.end);
    return {i.first, at, 1, 0, i.count};
  }
  if (general.plan.target == Target::kX) {
    const Progression k = solve(at * stride - axis.offset, dilation, axis.y_extent, 0, axis.kernel);
    return {at, k.first, 0, 1, k.count};
  }
  // The taps whose input, if it is a whole number, lies in [begin, end).
  const Index sum = at + axis.offset, top = (axis.end - 1) * stride;
  const Progression k = solve(top - sum, dilation, top - axis.begin * stride + 1, 0, axis.kernel);
  const Index step = general.tap_steps[a];
  for (Index j = 0; j < lesser(step, k.count); ++j) {
    const Index reached = sum - (k.first + j) * dilation, count = ceil_div(k.count - j, step);
    if (reached % stride != 0) continue;
    return {reached / stride, k.first + j, count > 1 ? -step * dilation / stride : 0, step, count};
  }
  return {};
}

template <class S>
__global__ void __launch_bounds__(kThreads, 2)
    conv_general_kernel(const __grid_constant__ General general, const Teams teams,
                        const S* __restrict__ x, const S* __restrict__ w, const S* __restrict__ y,
                        const S* __restrict__ bias, const Output<S> output) {
  const ConvPlan& plan = general.plan;
  const bool to_y = plan.target == Target::kY, to_x = plan.target == Target::kX;
  const bool active = teams.item() < general.count;
  Index rest = active ? teams.item() : 0, offset = 0, total = active;
  Terms terms[kMaxConvAxes];
  for (int a = plan.rank - 1; a >= 0; --a) {
    const ConvAxis& axis = plan.axes[a];
    const Index size = to_y ? axis.y_extent : to_x ? axis.x_size : axis.kernel, at = rest % size;
    rest /= size;
    offset += at * (to_y ? axis.y_stride : to_x ? axis.x_stride : axis.w_stride);
    terms[a] = terms_of(general, a, at);
    total *= terms[a].count;
  }
  // The channel that is summed over starts at 0.
  const Index outs = to_x ? 1 : plan.y_channels, ins = to_y ? 1 : plan.x_channels;
  const Index out = rest % outs, group = rest / outs / ins;
  const Index in = group * plan.x_channels + rest / outs % ins;
  const Index channel = group * plan.y_channels + out;
  const Index x_start = in * plan.x_channel_stride, y_start = channel * plan.y_channel_stride;
  const Index w_start = in * plan.w_x_stride + out * plan.w_y_stride;
  offset += to_y ? y_start : to_x ? x_start : w_start;

  Sum<S> sum[1] = {};
  if (bias && teams.first_term() == 0)
    sum[0] = to_sum(bias[(to_y ? channel : in) * plan.bias_stride]);
  for (Index term = teams.first_term(); term < total; term += teams.term_step()) {
    Index digits = term, x_at = x_start, w_at = w_start, y_at = y_start;
    for (int a = plan.rank - 1; a >= 0; --a) {
      const ConvAxis& axis = plan.axes[a];
      const Index j = digits % terms[a].count;
      digits /= terms[a].count;
      const Index i = terms[a].i + j * terms[a].i_step, k = terms[a].k + j * terms[a].k_step;
      x_at += source_of(axis.mode, axis.x_size, i) * axis.x_stride;
      w_at += k * axis.w_stride;
      y_at += axis.y_source(i * axis.stride + k * axis.dilation - axis.offset) * axis.y_stride;
    }
    if (plan.target == Target::kW) {
      sum[0] += (x ? to_sum(x[x_at]) : 1) * to_sum(y[y_at]);
      continue;
    }
    const S* source = to_y ? x + x_at : y + y_at;
    const Index channels = to_y ? plan.x_channels : plan.y_channels;
    const Index source_stride = to_y ? plan.x_channel_stride : plan.y_channel_stride;
    const Index w_stride = to_y ? plan.w_x_stride : plan.w_y_stride;
#pragma unroll 4
    for (Index c = 0; c < channels; ++c) {
      sum[0] += to_sum(source[c * source_stride]) * to_sum(w[w_at + c * w_stride]);
    }
  }
  if (teams.reduce(sum) && active) output.put(offset, sum[0]);
}

void run(Context& context, const ConvPlan& plan, const ConvData& data) {
  General general{plan, element_count(plan, plan.target), {}};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    general.tap_steps[a] = axis.stride / std::gcd(axis.stride, axis.dilation);
  }
  // Only the sums of a weight are long enough to share between threads.
  const bool to_w = plan.target == Target::kW;
  const Teams teams(general.count, to_w ? plan.total(&ConvAxis::x_size) : 1, true);
  void* target = to_w ? data.w : plan.target == Target::kY ? data.y : data.x;
  const void* bias = to_w ? nullptr : data.bias;
  with_number(plan.number, [&](auto zero) {
    using S = decltype(zero);
    with_output<S>(context, plan.number, target, general.count, teams.splits, [&](auto out) {
      launch(context, conv_general_kernel<S>, teams.grid<Sum<S>, 1>(), general, teams,
             static_cast<const S*>(data.x), static_cast<const S*>(data.w),
             static_cast<const S*>(data.y), static_cast<const S*>(bias), out);
    });
  });
}

}  // namespace

Schedule schedule_general(const ConvPlan& plan) {
  const double terms = 1.0 * element_count(plan, Target::kW) * plan.total(&ConvAxis::x_size);
  const double channels = plan.target == Target::kW   ? 1
                          : plan.target == Target::kY ? plan.x_channels
                                                      : plan.y_channels;
  // Each tap costs 64-bit divisions on every axis, which the channels that it sums share.
  return {launch_seconds(terms / kThreads, 10 + 200 * plan.rank / channels),
          [plan](Context& context, const ConvData& data) {
            run(context, plan, data);
            if (!data.epilogue) return;
            ConvData summed = data;
            summed.bias = nullptr;
            finish_target(context, plan, summed);
          }};
}

}  // namespace tpe::cuda
