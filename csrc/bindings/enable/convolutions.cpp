// `enable`'s convolutions on the CPU. A pass reaches the selector only if our result can have the
// strides that stock's would.
#include "bindings/device/answer.h"
#include "bindings/device/cpu_pass.h"
#include "bindings/enable/call.h"

namespace tpe::enable {
namespace {

// oneDNN keeps a channels-last layout, and so do stock's own kernels for 2-D layers with one group,
// but for NNPACK's, and for the gradient of a weight that has both layouts at once.
bool stays_channels_last(const Call& call, const Pass& pass) {
  constexpr Index kNnpackBatch = 16;
  const Layout& layout = pass.layouts[pass.target];
  if (layout.rank() == 3) return false;
  const bool has_both =
      pass.target == Target::kW && has_strides_of(layout, dense_layout(layout.sizes, false));
  return (layout.rank() == 4 && call.geometry.groups == 1 && !has_both &&
          (call.output_sizes[0] < kNnpackBatch || pass.number != Number::kFloat32)) ||
         stock::uses_onednn(call.input, call.weight, call.geometry);
}

// An operand without neighbouring elements, as the real part of a complex tensor is, would be read
// one element at a time, and by some algorithms many times. So it is copied first, as stock does.
Pass pass_for(const Call& call, Target target, bool channels_last, bool sums_bias = false) {
  Pass pass = call.pass(target, channels_last, sums_bias);
  for (Layout* read : {&pass.layouts[pass.source()], &pass.layouts[pass.factor()]}) {
    bool has_neighbours = false;
    for (Index a = 0; a < read->rank(); ++a)
      has_neighbours |= read->strides[a] == 1 && read->sizes[a] > 1;
    if (!has_neighbours) *read = usual_layout(*read);
  }
  return pass;
}

Reason why_left(const Call& call, const Pass& pass, bool channels_last) {
  if (channels_last && !stays_channels_last(call, pass))
    return "stock's strides for it are not known";
  return call.is_traced() ? "torch.jit.trace is recording" : nullptr;
}

std::optional<Results> attempt(const Call& call, Target target, bool sums_bias) {
  const bool channels_last = call.is_seen_channels_last();
  const Pass pass = pass_for(call, target, channels_last, sums_bias);
  if (why_left(call, pass, channels_last)) return std::nullopt;
  CpuPass device(pass, Caller::kStock);
  try {
    const select::Selection selection = device.select();
    if (!selection.candidate->is_stock()) return device.run(*selection.candidate);
  } catch (const std::exception&) {
    // Only memory can have run out. Programs look for stock's words for that.
  }
  return std::nullopt;
}

// With `grad`, for the gradient of the input or, if `of_weight`, of the weight.
Indices explain(const std::optional<Tensor>& grad, const Tensor& input, const Tensor& weight,
                const std::optional<Tensor>& bias, const Indices& stride, const Indices& padding,
                const Indices& dilation, bool transposed, const Indices& output_padding,
                int64_t groups, bool of_weight) {
  const stock::Geometry geometry{stride, padding, dilation, transposed, output_padding, groups};
  const Call call(grad ? &*grad : nullptr, input, weight, bias, geometry);
  const auto left = [](Reason reason) { return answer(std::string("aten: ") + reason); };
  if (!stock::is_reachable()) return left("enable() does nothing on this torch");
  if (call.doubt) return left(call.doubt);
  const bool channels_last = call.is_seen_channels_last();
  const Pass pass = pass_for(call, call.target(of_weight), channels_last);
  if (const Reason reason = why_left(call, pass, channels_last)) return left(reason);
  return answer(CpuPass(pass, Caller::kStock).select(false));
}

// Returns whether they are in place. The library is never destroyed.
bool register_kernels() {
  static const bool is_done = stock::is_reachable() && [] {
    Library& library = *new Library(Library::Kind::IMPL, "aten", "CPU", __FILE__, __LINE__);
    register_convolutions<attempt>(library), register_cpu_pads(library);
    return true;
  }();
  return is_done;
}

template <bool kAnswer>
bool always(const Tensor&) {
  return kAnswer;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("register_kernels() -> bool");
  library.def("is_tracing(Tensor tensor) -> bool");
  library.def(
      "explain_stock_convolution(Tensor? grad, Tensor input, Tensor weight, Tensor? bias, "
      "int[] stride, int[] padding, int[] dilation, bool transposed, int[] output_padding, "
      "int groups, bool of_weight) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("register_kernels", TORCH_BOX(&register_kernels));
  library.impl("is_tracing", TORCH_BOX(&always<false>));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("explain_stock_convolution", TORCH_BOX(&explain));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, Tracer, library) {
  library.impl("is_tracing", TORCH_BOX(&always<true>));
}

}  // namespace tpe::enable
