#include "cuda/contraction.h"

#include <algorithm>

#include "cuda/index.h"

namespace tpe::cuda {
namespace {

MatrixAxis plain_axis(Index origin, Index size, Index stride) {
  return {origin, {0, size, size, stride, Mode::kConstant}};
}

Contraction of_gather(const Volume& plan, const ConvData& data) {
  const Gather gather = as_gather(plan, data);
  Contraction result{};
  Matrix &source = result.a, &w = result.b, &target = result.c;
  result.m = {plan.batch().in_size, {}, false};
  result.n = {gather.targets, {}, gather.target_channel_stride == 1};
  result.k = {gather.sources, {}, gather.source_channel_stride == 1};
  source = {gather.source,
            gather.sources * gather.source_channel_stride,
            {gather.source_batch_stride},
            {gather.source_channel_stride}};
  w = {data.w, gather.w_group_stride, {gather.w_target_stride}, {gather.w_source_stride}};
  target = {gather.target,
            gather.targets * gather.target_channel_stride,
            {gather.target_batch_stride},
            {gather.target_channel_stride}};
  for (int a = 0; a < kVolumeAxes; ++a) {
    const GatherAxis& axis = gather.axes[a];
    result.m.sizes[a] = ceil_div(axis.size + axis.shift, axis.phases);
    result.n.sizes[a] = axis.phases;
    result.k.sizes[a] = ceil_div(axis.kernel, axis.phases);
    source.rows.positions[a] = axis.scale;
    source.columns.positions[a] = axis.step;
    source.axes[a] = {axis.origin, axis.source};
    w.rows.positions[a] = 1;
    w.columns.positions[a] = axis.phases;
    w.axes[a] = plain_axis(0, axis.kernel, axis.w_stride);
    target.rows.positions[a] = axis.phases;
    target.columns.positions[a] = 1;
    target.axes[a] = plain_axis(-axis.shift, axis.size, axis.target_stride);
  }
  result.bias = gather.bias;
  result.bias_stride = plan.bias_stride;
  result.channels = plan.groups * gather.targets;
  result.channel_stride = greater(gather.target_channel_stride, 1);
  return result;
}

Contraction of_weight(const Volume& plan, const ConvData& data) {
  Contraction result{};
  Matrix &x = result.a, &y = result.b, &w = result.c;
  result.m = {plan.in_channels, {1, 1, 1}, false};
  result.n = {plan.out_channels, {}, plan.y_channel_stride == 1};
  result.k = {plan.batch().in_size, {}, false};
  x = {data.x,
       plan.in_channels * plan.x_channel_stride,
       {plan.x_channel_stride},
       {plan.batch().x_stride}};
  y = {data.y,
       plan.out_channels * plan.y_channel_stride,
       {plan.y_channel_stride},
       {plan.batch().y_stride}};
  w = {data.w, plan.in_channels * plan.w_in_stride, {plan.w_in_stride}, {plan.w_out_stride}};
  for (int a = 0; a < kVolumeAxes; ++a) {
    const ConvAxis& axis = plan.spatial(a);
    result.n.sizes[a] = axis.kernel;
    result.k.sizes[a] = axis.end - axis.begin;
    x.columns.positions[a] = 1;
    x.axes[a] = {axis.begin, x_window(axis)};
    y.rows.positions[a] = axis.dilation;
    y.columns.positions[a] = axis.stride;
    y.axes[a] = {axis.begin * axis.stride - axis.offset - axis.y_before, y_window(axis)};
    w.columns.positions[a] = 1;
    w.axes[a] = plain_axis(0, axis.kernel, axis.w_stride);
  }
  return result;
}

}  // namespace

std::optional<Contraction> as_contraction(const Volume& plan, const ConvData& data) {
  if (plan.target != Target::kW && !can_gather(plan)) return std::nullopt;
  Contraction result = plan.target == Target::kW ? of_weight(plan, data) : of_gather(plan, data);
  result.number = plan.number;
  result.groups = plan.groups;
  result.output_count = element_count(plan, plan.target);
  if (result.n.count() > result.m.count()) {
    std::swap(result.m, result.n);
    std::swap(result.a, result.b);
    std::swap(result.c.rows, result.c.columns);
  }
  // A stride far longer than the output leaves most of c absent.
  const double entries = result.groups * result.m.count() * result.n.count();
  if (entries > 64.0 * result.output_count + 4096 ||
      std::max(result.m.count(), result.k.count()) >= kMaxCount32) {
    return std::nullopt;
  }
  return result;
}

}  // namespace tpe::cuda
