#include "bindings/enable/call.h"

namespace tpe::enable {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

// Stock repeats a list of one value for every axis.
Index at(const Indices& values, Index a) { return values[values.size() == 1 ? 0 : a]; }

Layout as_2d(Layout layout) {
  layout.strides.insert(layout.strides.begin() + 2, layout.sizes[2] * layout.strides[2]);
  layout.sizes.insert(layout.sizes.begin() + 2, 1);
  return layout;
}

stock::Geometry take_geometry(StableIValue* stack) {
  return {to<Indices>(stack[0]), to<Indices>(stack[1]), to<Indices>(stack[2]),
          to<bool>(stack[3]),    to<Indices>(stack[4]), to<int64_t>(stack[5])};
}

}  // namespace

// Accepts only what every kernel of stock's does.
Reason Call::check_arguments() {
  constexpr Reason kBad = "its arguments";
  if (!input.defined() || !weight.defined() || (grad && !grad->defined())) return kBad;
  if (!number_of(dtype_of(input))) return "its dtype";
  for (const Tensor* other : {&weight, bias, grad}) {
    if (other && dtype_code(*other) != dtype_code(input)) return "its dtypes differ";
    if (other && device_of(*other) != device_of(input)) return "its devices differ";
  }
  const auto x = input.sizes(), w = weight.sizes();
  const auto& [stride, padding, dilation, transposed, output_padding, groups] = geometry;
  const Index rank = static_cast<Index>(w.size()) - 2;
  if (rank < 1 || rank > 3 || x.size() != w.size()) return kBad;
  if (input.numel() == 0 || weight.numel() == 0) return "an empty tensor";
  for (const Indices* list : {&stride, &padding, &dilation, &output_padding}) {
    if (list->size() != 1 && std::ssize(*list) != rank) return kBad;
    for (Index value : *list) {
      if (value < 0 || value > stock::kMaxExtent) return kBad;
    }
  }
  if (groups < 1 || w[0] % groups != 0 || x[1] != (transposed ? w[0] : w[1] * groups)) return kBad;
  const Index channels = transposed ? w[1] * groups : w[0];
  if (bias && (bias->dim() != 1 || bias->size(0) != channels)) return kBad;
  const Indices zeros(rank, 0);
  arguments = {zeros, zeros, zeros, groups, zeros, transposed};
  output_sizes.assign(rank + 2, channels), output_sizes[0] = x[0];
  double elements = static_cast<double>(x[0]) * channels;
  for (Index a = 0; a < rank; ++a) {
    const Index size = x[a + 2], extra = at(output_padding, a);
    const Index step = arguments.stride[a] = at(stride, a);
    const Index gap = arguments.dilation[a] = at(dilation, a);
    const Index both = 2 * (arguments.offset[a] = at(padding, a));
    if (step < 1 || gap < 1 || greater(size, w[a + 2]) > stock::kMaxExtent) return kBad;
    if (extra >= (transposed ? greater(step, gap) : 1)) return kBad;
    const Index reach = (w[a + 2] - 1) * gap + 1;
    const Index outputs = transposed ? (size - 1) * step + reach - both + extra
                                     : floor_div(size + both - reach, step) + 1;
    if (outputs < 1 || greater(outputs, reach) > stock::kMaxExtent) return kBad;
    elements *= output_sizes[a + 2] = outputs;
  }
  if (greater(input.numel(), weight.numel()) >= kMaxExtent || elements >= kMaxExtent / 2)
    return kBad;
  return grad && layout_of(*grad).sizes != output_sizes ? kBad : nullptr;
}

// Stock makes a 1-D layer's input contiguous first, which leaves its axes of size 1 as they are.
bool Call::is_seen_channels_last() const {
  const Layout x = layout_of(input), w = layout_of(weight);
  if (w.rank() > 3) return is_channels_last(x) || is_channels_last(w);
  return is_channels_last(as_2d(w)) || (input.is_contiguous() && is_channels_last(as_2d(x)));
}

// The stable ABI cannot see the tracer, so this asks an operator that has a kernel on its key.
bool Call::is_traced() const {
  if (grad) return false;
  StableIValue stack[] = {from(input)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("_torch_pad_ext::is_tracing", "", stack, TORCH_ABI_VERSION));
  return to<bool>(stack[0]);
}

Pass Call::pass(Target target, bool channels_last, bool sums_bias) const {
  const bool of_input = target == arguments.input(), of_weight = target == Target::kW;
  Pass pass{target, arguments, of_input ? grad : &input, of_weight ? grad : &weight};
  pass.layouts[pass.source()] = checked_layout(of_input ? "grad_output" : "input", *pass.first);
  pass.layouts[pass.factor()] = checked_layout(of_weight ? "grad_output" : "weight", *pass.second);
  pass.layouts[target] = dense_layout(
      grad ? layout_of(of_weight ? weight : input).sizes : output_sizes, channels_last);
  if (bias) checked_layout("bias", *bias), pass.bias = *bias;
  pass.sums_bias = sums_bias, pass.number = checked_number(input);
  return pass;
}

void convolution(StableIValue* stack, Attempt attempt) {
  const Tensor input = to<Tensor>(stack[0]), weight = to<Tensor>(stack[1]);
  const auto bias = to<std::optional<Tensor>>(stack[2]);
  const stock::Geometry geometry = take_geometry(stack + 3);
  std::optional<Results> ours;
  if (is_on()) {
    const Call call(nullptr, input, weight, bias, geometry);
    if (!call.doubt) ours = attempt(call, call.arguments.output(), false);
  }
  stack[0] = from(ours ? ours->written : stock::convolution(input, weight, bias, geometry));
}

// The input's gradient and the weight's are judged apart, and stock computes what is left.
void convolution_backward(StableIValue* stack, Attempt attempt) {
  const Tensor grad = to<Tensor>(stack[0]), input = to<Tensor>(stack[1]);
  const Tensor weight = to<Tensor>(stack[2]);
  const auto bias_sizes = to<std::optional<Indices>>(stack[3]);
  const stock::Geometry geometry = take_geometry(stack + 4);
  const auto wanted = to<std::vector<bool>>(stack[10]);
  check(wanted.size() == 3, "output_mask must hold 3 values, got ", wanted.size());
  std::optional<Results> of_input, of_weight;
  if (is_on()) {
    const Call call(&grad, input, weight, std::nullopt, geometry);
    if (!call.doubt && wanted[0]) of_input = attempt(call, call.arguments.input(), false);
    if (!call.doubt && wanted[1]) of_weight = attempt(call, Target::kW, wanted[2]);
  }
  const stock::Mask left{wanted[0] && !of_input, wanted[1] && !of_weight, wanted[2] && !of_weight};
  stock::Gradients found;  // A `Tensor` starts out undefined.
  if (left != stock::Mask{} || !(of_input || of_weight))
    found = stock::convolution_backward(grad, input, weight, bias_sizes, geometry, left);
  if (of_input) found[0] = of_input->written;
  if (of_weight)
    found[1] = of_weight->written, found[2] = of_weight->bias_gradient.value_or(Tensor());
  for (int r = 0; r < 3; ++r) stack[r] = from(found[r]);
}

void mirroring_pad(StableIValue* stack, PadAttempt attempt, Mode mode, Index rank, bool backward) {
  const Tensor first = to<Tensor>(stack[0]), input = backward ? to<Tensor>(stack[1]) : first;
  const Tensor* grad = backward ? &first : nullptr;
  const Indices padding = to<Indices>(stack[1 + backward]);
  std::optional<Tensor> ours;
  if (is_on()) ours = attempt(grad, input, padding, rank, mode);
  stack[0] = from(ours ? *ours : stock::pad(mode, rank, grad, input, padding));
}

}  // namespace tpe::enable
