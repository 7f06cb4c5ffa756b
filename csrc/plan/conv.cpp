#include "plan/conv.h"

#include <algorithm>
#include <utility>

namespace tpe {
namespace {

void check_list(const char* name, const Indices& values, Index rank, Index least) {
  check(static_cast<Index>(values.size()) == rank, name, " must hold ", rank,
        " values, one for each spatial axis, got ", values);
  for (Index value : values) {
    check(value > -kMaxExtent && value < kMaxExtent, name, " is too large, got ", values);
    check(value >= least, name, " must be at least ", least, ", got ", values);
  }
}

bool fits(Index a, Index b) { return a < kMaxExtent / b; }

Indices shape(Index first, Index second, const Indices& rest) {
  Indices sizes{first, second};
  sizes.insert(sizes.end(), rest.begin(), rest.end());
  return sizes;
}

}  // namespace

void complete_layouts(Target target, ConvLayouts& layouts, const Indices& size,
                      const ConvArguments& arguments) {
  // The two tensors that the operator takes, in its order and under its names.
  const Layout& first =
      layouts[target == arguments.input() ? arguments.output() : arguments.input()];
  const Layout& second = layouts[target == Target::kW ? arguments.output() : Target::kW];
  const char* source = arguments.source_name(target);
  const char* name = target == Target::kW ? "grad" : "weight";
  const Index rank = second.rank() - 2, groups = arguments.groups;
  check(rank >= 1 && rank <= kMaxSpatialAxes, name, " must have from 1 to ", kMaxSpatialAxes,
        " spatial axes, got shape ", second.sizes);
  check(first.rank() == second.rank(), source, " must have as many axes as ", name, " of shape ",
        second.sizes, ", got shape ", first.sizes);
  check_list("stride", arguments.stride, rank, 1);
  check_list("offset", arguments.offset, rank, -kMaxExtent);
  check_list("dilation", arguments.dilation, rank, 1);
  check_list(target == Target::kW                            ? "kernel_size"
             : !arguments.transposed && target == Target::kY ? "input_size"
                                                             : "output_size",
             size, rank, target == Target::kW);
  check_list("modes", arguments.modes, rank, -kMaxExtent);
  check(groups >= 1, "groups must be at least 1, got ", groups);

  const Index batch = first.sizes[0], channels = first.sizes[1];
  Indices sizes;
  if (target == Target::kW) {
    check(second.sizes[0] == batch, "grad must have input's batch of ", batch, ", got shape ",
          second.sizes);
    check(channels % groups == 0 && second.sizes[1] % groups == 0, "groups must divide the ",
          channels, " and ", second.sizes[1], " channels of input and grad, got ", groups);
    sizes = shape(layouts.x.sizes[1], layouts.y.sizes[1] / groups, size);
  } else {
    check(std::count(second.sizes.begin() + 2, second.sizes.end(), 0) == 0,
          "weight must not have an empty kernel, got shape ", second.sizes);
    check(second.sizes[1] == 0 || fits(groups, second.sizes[1]), "groups is too large, got ",
          groups);
    check(second.sizes[0] % groups == 0, "groups must divide the first axis of weight of shape ",
          second.sizes, ", got ", groups);
    const Index in = second.sizes[0], out = second.sizes[1] * groups;
    const Index expected = target == Target::kY ? in : out;
    check(channels == expected, source, " must have ", expected, " channels for weight of shape ",
          second.sizes, ", got shape ", first.sizes);
    sizes = shape(batch, target == Target::kY ? out : in, size);
  }
  layouts[target] =
      dense_layout(std::move(sizes), is_channels_last(first) || is_channels_last(second));

  const Layout& extended = layouts[arguments.input()];
  for (Index a = 0; a < rank; ++a) {
    const Index x_size = layouts.x.sizes[a + 2];
    for (const Layout* layout : {&layouts.x, &layouts.w, &layouts.y}) {
      check(layout->sizes[a + 2] < kMaxExtent, "shape ", layout->sizes, " is too large");
    }
    check(fits(x_size, arguments.stride[a]) || x_size <= 1, "stride is too large, got ",
          arguments.stride);
    check(fits(layouts.w.sizes[a + 2] - 1, arguments.dilation[a]), "dilation is too large, got ",
          arguments.dilation);
    check(checked_mode(arguments.modes[a]) == Mode::kConstant || extended.sizes[a + 2] > 0,
          "modes cannot extend an empty axis, got ", arguments.modes, " for shape ",
          extended.sizes);
  }
}

ConvAxis conv_axis(const ConvLayouts& layouts, const ConvArguments& arguments, Index a) {
  ConvAxis axis{};
  axis.x_size = layouts.x.sizes[a + 2];
  axis.y_extent = layouts.y.sizes[a + 2];
  axis.kernel = layouts.w.sizes[a + 2];
  axis.stride = arguments.stride[a];
  axis.dilation = axis.kernel > 1 ? arguments.dilation[a] : 1;
  axis.offset = arguments.offset[a];
  // A stride that is never stepped along may hold anything.
  axis.x_stride = axis.x_size > 1 ? layouts.x.strides[a + 2] : 1;
  axis.y_stride = axis.y_extent > 1 ? layouts.y.strides[a + 2] : 1;
  axis.w_stride = axis.kernel > 1 ? layouts.w.strides[a + 2] : 1;
  const Mode mode = static_cast<Mode>(arguments.modes[a]);
  axis.mode = arguments.transposed ? mode : Mode::kConstant;
  axis.y_mode = arguments.transposed ? Mode::kConstant : mode;
  axis.y_size = axis.y_extent;
  if (axis.y_mode != Mode::kConstant) {
    axis.y_before = std::exchange(axis.offset, 0);
    axis.y_extent = (axis.x_size - 1) * axis.stride + axis.reach();
  }
  const bool extends = axis.mode != Mode::kConstant;
  axis.begin = extends ? ceil_div(axis.offset - axis.reach() + 1, axis.stride) : 0;
  axis.end = extends ? floor_div(axis.offset + axis.y_extent - 1, axis.stride) + 1 : axis.x_size;
  return axis;
}

ConvPlan plan_conv(Target target, Number number, const ConvLayouts& layouts,
                   const ConvArguments& arguments, Index bias_stride) {
  const auto stride = [](const Layout& layout, Index axis) {
    return layout.sizes[axis] > 1 ? layout.strides[axis] : 0;
  };
  const Index batch = layouts.x.sizes[0];
  ConvPlan plan;
  plan.target = target;
  plan.number = number;
  plan.transposed = arguments.transposed;
  plan.groups = arguments.groups;
  plan.x_channels = layouts.w.sizes[0] / arguments.groups;
  plan.y_channels = layouts.w.sizes[1];
  plan.x_channel_stride = stride(layouts.x, 1);
  plan.y_channel_stride = stride(layouts.y, 1);
  plan.w_x_stride = stride(layouts.w, 0);
  plan.w_y_stride = stride(layouts.w, 1);
  plan.bias_stride = bias_stride;
  plan.axes[0] = {
      batch, batch,          1, 1, 1, 0, stride(layouts.x, 0), stride(layouts.y, 0), 1, 0,
      batch, Mode::kConstant};
  plan.rank = 1;
  for (Index a = 0; a + 2 < layouts.w.rank(); ++a) {
    const ConvAxis axis = conv_axis(layouts, arguments, a);
    const bool idle = axis.x_size == 1 && axis.y_extent == 1 && axis.kernel == 1 &&
                      axis.stride == 1 && axis.offset == 0 && axis.y_size == 1;
    if (!idle) plan.axes[plan.rank++] = axis;
  }
  return plan;
}

}  // namespace tpe
