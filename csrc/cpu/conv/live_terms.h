// Which terms of a convolution's sum reach one result, for the algorithms that visit only those.
#pragma once

#include <numeric>

#include "plan/conv.h"

namespace tpe::cpu {

inline Index ConvAxis::* target_size(Target target) {
  return target == Target::kY   ? &ConvAxis::y_extent
         : target == Target::kX ? &ConvAxis::x_size
                                : &ConvAxis::kernel;
}

// The live terms of one axis, for one index of the target: `count` triples (i, k, o), evenly
// spaced.
struct Terms {
  Index count, i, k, o, i_step, k_step, o_step;
};

inline Terms terms_of(Target target, const ConvAxis& axis, Index at) {
  const Index stride = axis.stride, dilation = axis.dilation;
  if (target == Target::kW) {
    const Index base = at * dilation - axis.offset;
    const Index first = greater(axis.begin, ceil_div(-base, stride));
    const Index end = lesser(axis.end, ceil_div(axis.y_extent - base, stride));
    return {end - first, first, at, first * stride + base, 1, 0, stride};
  }
  if (target == Target::kX) {
    const Index base = at * stride - axis.offset, first = greater(0, ceil_div(-base, dilation));
    const Index end = lesser(axis.kernel, ceil_div(axis.y_extent - base, dilation));
    return {end - first, at, first, base + first * dilation, 0, 1, dilation};
  }
  const Index reached = at + axis.offset, common = dilation == 1 ? 1 : std::gcd(stride, dilation);
  Index first = greater(0, ceil_div(reached - (axis.end - 1) * stride, dilation));
  const Index end = lesser(axis.kernel, floor_div(reached - axis.begin * stride, dilation) + 1);
  while (first < end && floor_mod(reached - first * dilation, stride) != 0) ++first;
  if (first >= end) return {};
  const Index k_step = floor_div(stride, common);
  return {ceil_div(end - first, k_step),
          floor_div(reached - first * dilation, stride),
          first,
          at,
          -floor_div(dilation, common),
          k_step,
          0};
}

// The pairs of a position of x and a tap that meet y. Beyond kMostCounted taps, all are taken to.
inline double live_pairs(const ConvAxis& axis) {
  constexpr Index kMostCounted = 128;
  if (axis.kernel > kMostCounted) return 1.0 * axis.kernel * (axis.end - axis.begin);
  double pairs = 0;
  for (Index k = 0; k < axis.kernel; ++k) pairs += greater(terms_of(Target::kW, axis, k).count, 0);
  return pairs;
}

inline double live_pairs(const ConvPlan& plan) {
  double pairs = 1;
  for (int a = 0; a < plan.rank; ++a) pairs *= live_pairs(plan.axes[a]);
  return pairs;
}

}  // namespace tpe::cpu
