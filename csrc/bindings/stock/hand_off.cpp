#include "bindings/stock/hand_off.h"

#include "cpu/conv/live_terms.h"

namespace tpe {
namespace {

constexpr double kMaxStockPhases = 1024;

// A copy of `input` after a leaky ReLU, as the epilogue of a layer that does nothing else.
Tensor activated(const ConvCall& call, double slope) {
  const Layout& given = call.layouts[call.source()];
  const Layout layout = dense_layout(given.sizes, is_channels_last(given));
  Tensor copy = copy_with_layout(call.input, layout);
  const Index rank = layout.rank() - 2, channels = layout.sizes[1];
  const Indices ones(rank, 1), zeros(rank, 0);
  Indices kernel(rank + 2, 1);
  kernel[0] = channels;
  const ConvPlan identity =
      plan_conv(Target::kY, call.number, {layout, dense_layout(kernel, false), layout},
                {ones, zeros, ones, channels, zeros}, 0);
  cpu::Epilogue epilogue;
  epilogue.activation.first = slope;
  cpu::finish_target(identity, {nullptr, nullptr, copy.mutable_data_ptr(), nullptr, &epilogue});
  return copy;
}

Tensor padded(const Tensor& input, const StockLayer& layer) {
  return layer.widths.empty() ? input
                              : pad<Cpu>(input, layer.widths, layer.modes, 0, 0, std::nullopt);
}

// Of the input, stock's backward operator needs only the shape and the layout.
std::optional<Tensor> input_gradient_in_stock(const ConvCall& call, const StockLayer& layer) {
  const Layout& layout = call.layouts[call.target];
  Indices sizes = layout.sizes;
  for (size_t i = 0; i < layer.widths.size(); ++i)
    sizes[sizes.size() - 1 - i / 2] += layer.widths[i];
  const Tensor input =
      allocate(call.input, dense_layout(sizes, is_channels_last(layout)), dtype_code(call.input));
  const auto found = stock::convolution_backward(call.input, input, call.weight, std::nullopt,
                                                 layer.geometry, {1, 0, 0});
  if (!found) return std::nullopt;
  return layer.widths.empty() ? (*found)[0]
                              : pad_adjoint<Cpu>((*found)[0], layer.widths, layer.modes);
}

// Channels-last, but with another stride on an axis of size 1.
bool is_oddly_channels_last(const Layout& layout) {
  const Layout last = dense_layout(layout.sizes, true);
  return layout.strides != last.strides && has_strides_of(layout, last) &&
         !has_strides_of(layout, dense_layout(layout.sizes, false));
}

// The calls on which stock is known to crash, or to give wrong values.
bool trips_stock(const ConvLayouts& layouts, const Indices& strides, const ConvPlan& plan) {
  double phases = 1;
  for (Index stride : strides) phases *= stride;
  // oneDNN crashes on a transposed layer of 2^14 phases, and where every tap reads padding.
  if (phases > kMaxStockPhases || cpu::live_pairs(plan) == 0) return true;
  // Its gradient of a strided pointwise weight is wrong for some channel counts.
  if (plan.target == Target::kW && phases > 1 && plan.total(&ConvAxis::kernel) == 1) return true;
  // On AVX-512 it can misplace the strides over a single channel that is channels-last.
  if (plan.target == Target::kX && plan.out_channels == 1 && strides.back() > 1 &&
      (plan.groups == 1 || !plan.depthwise()) &&
      (is_channels_last(layouts.y) || is_channels_last(layouts.w))) {
    return true;
  }
  // There it also fails on maps that are shorter than the kernel or the stride, and on the weight
  // gradient of a volume that is padded by more than half the kernel.
  for (const ConvAxis* axis = plan.axes; axis != plan.axes + plan.rank; ++axis) {
    if (axis->y_mode != Mode::kConstant) continue;  // Stock gets a padded copy.
    if (greater(axis->reach(), axis->stride) > axis->y_size) return true;
    if (plan.target == Target::kW && strides.size() == 3 && 2 * axis->offset > axis->reach())
      return true;
  }
  // It and torch's own kernels misread such tensors of a grouped layer.
  return plan.groups > 1 &&
         (is_oddly_channels_last(layouts.x) || is_oddly_channels_last(layouts.w) ||
          is_oddly_channels_last(layouts.y));
}

}  // namespace

std::optional<StockLayer> hand_off(const ConvLayouts& layouts, const ConvArguments& arguments,
                                   const cpu::Choice& choice) {
  if (keeps_calls && forced_maker != Maker::kStock) return std::nullopt;
  const Index rank = layouts.w.rank() - 2;
  if (rank > 3 || !prefers_stock(choice) || trips_stock(layouts, arguments.stride, choice.plan()))
    return std::nullopt;

  const Indices zeros(rank, 0);
  StockLayer layer{
      {},
      {},
      {arguments.stride, zeros, arguments.dilation, arguments.transposed, zeros, arguments.groups}};
  for (Index a = rank - 1; a >= 0; --a) {
    const Index size = layouts[arguments.input()].sizes[a + 2];
    const Index outputs = layouts[arguments.output()].sizes[a + 2];
    const Index kernel = layouts.w.sizes[a + 2], stride = arguments.stride[a];
    const Index before = arguments.offset[a], reach = (kernel - 1) * arguments.dilation[a] + 1;
    const Index mode = arguments.modes[a];
    if (before < 0) return std::nullopt;
    if (std::max({size, outputs, stride, arguments.dilation[a], before, reach}) > kMaxStockExtent) {
      return std::nullopt;
    }
    if (arguments.transposed) {
      const Index extra = outputs - ((size - 1) * stride + reach - 2 * before);
      if (mode != 0 || extra < 0 || extra >= stride) return std::nullopt;
      layer.geometry.padding[a] = before, layer.geometry.output_padding[a] = extra;
      continue;
    }
    const auto fits = [&](Index after) {
      return floor_div(before + size + after - reach, stride) + 1 == outputs;
    };
    const Index after = greater((outputs - 1) * stride + reach - size - before, 0);
    const bool stock_pads = mode == 0 && fits(before);
    // A padded copy that dwarfs its input would cost more than stock can gain.
    if (!stock_pads && (!fits(after) || greater(before, after) > size + kernel))
      return std::nullopt;
    layer.geometry.padding[a] = stock_pads ? before : 0;
    layer.widths.insert(layer.widths.end(), {stock_pads ? 0 : before, stock_pads ? 0 : after});
    layer.modes.push_back(mode);
  }
  if (layer.widths == Indices(2 * rank, 0)) layer.widths.clear();
  return layer;
}

std::optional<Tensor> run_in_stock(const ConvCall& call, const StockLayer& layer,
                                   double input_slope) {
  const Tensor input = input_slope == 1 ? call.input : activated(call, input_slope);
  const auto output =
      call.target == call.arguments.output()
          ? stock::convolution(padded(input, layer), call.weight, call.bias, layer.geometry)
          : input_gradient_in_stock(call, layer);
  if (!output || dtype_code(*output) != dtype_code(input)) return std::nullopt;
  return with_layout(*output, call.layouts[call.target]);
}

bool run_in_stock(const WeightCall& call, const StockLayer& layer) {
  const bool bias = call.data.bias;
  const auto found =
      stock::convolution_backward(call.grad, padded(call.input, layer), call.weight,
                                  Indices{call.grad.size(1)}, layer.geometry, {0, 1, bias});
  if (!found) return false;
  call.weight = with_layout((*found)[1], call.layouts.w);
  if (bias) call.bias = (*found)[2];
  return true;
}

}  // namespace tpe
