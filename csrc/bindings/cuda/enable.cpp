// `enable`'s kernels on CUDA, and what Python asks about a call there. They are registered when
// `enable()` and `tune()` are first on together. Until then stock's calls do not pass through us.
#include "bindings/cuda/pads.h"
#include "bindings/cuda/pass.h"
#include "bindings/device/answer.h"
#include "bindings/enable/call.h"

namespace tpe::enable {
namespace {

constexpr Reason kUntuned = "tune() is off";
constexpr Reason kChannelsLast = "it is channels-last, as cuDNN wants it";

bool is_asked() { return select::settings().tunes || select::settings().forced; }

// For the calls that remain, stock's results are contiguous.
Reason why_left(const Call& call) {
  if (!is_asked()) return kUntuned;
  if (call.is_seen_channels_last()) return kChannelsLast;
  return call.is_traced() ? "torch.jit.trace is recording" : nullptr;
}

std::optional<Results> attempt(const Call& call, Target target, bool sums_bias) {
  if (why_left(call)) return std::nullopt;
  const Pass pass = call.pass(target, false, sums_bias);
  CudaPass device(pass);
  const select::Selection selection = device.select();
  if (selection.candidate->is_stock()) return std::nullopt;
  return device.run(*selection.candidate);
}

// Calls `use(pad)` if the selector may choose, and otherwise says why not.
template <class Use>
Reason with_pad(const Tensor* grad, const Tensor& input, const Indices& padding, Index rank,
                Mode mode, const Use& use) {
  constexpr Reason kOther = "its arguments, dtype or layout";
  if (!is_asked()) return kUntuned;
  if (!input.defined() || (grad && !grad->defined()) || std::ssize(padding) != 2 * rank)
    return kOther;
  if (grad && (dtype_code(*grad) != dtype_code(input) || device_of(*grad) != device_of(input) ||
               is_channels_last(layout_of(input)))) {
    return kOther;
  }
  CudaPad pad(grad ? *grad : input, padding, mode, grad);
  if (!pad.is_stocks() || (grad && pad.result_sizes() != layout_of(input).sizes)) return kOther;
  use(pad);
  return nullptr;
}

std::optional<Tensor> attempt_pad(const Tensor* grad, const Tensor& input, const Indices& padding,
                                  Index rank, Mode mode) {
  std::optional<Tensor> ours;
  with_pad(grad, input, padding, rank, mode, [&](CudaPad& pad) {
    const select::Selection selection = pad.select();
    if (!selection.candidate->is_stock()) ours = pad.run(*selection.candidate).written;
  });
  return ours;
}

#define TPE_QUOTED(key) #key
#define TPE_NAME_OF(key) TPE_QUOTED(key)

// Returns whether they are in place. The library is never destroyed.
bool register_kernels() {
  static const bool is_done = stock::is_reachable() && [] {
    Library& library =
        *new Library(Library::Kind::IMPL, "aten", TPE_NAME_OF(TPE_CUDA_KEY), __FILE__, __LINE__);
    register_convolutions<attempt>(library), register_pads<attempt_pad>(library);
    return true;
  }();
  return is_done;
}

Indices left(Reason reason) { return answer(std::string("aten: ") + reason); }

Indices explain_layer(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                      bool transposed, const Indices& output_size, const Indices& stride,
                      const Indices& offset, const Indices& dilation, int64_t groups,
                      const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, bias, output_size, arguments);
  return call.has_sums() ? answer(CudaPass(call).select(false)) : answer(select::kStock);
}

Indices explain_convolution(const std::optional<Tensor>& grad, const Tensor& input,
                            const Tensor& weight, const std::optional<Tensor>& bias,
                            const Indices& stride, const Indices& padding, const Indices& dilation,
                            bool transposed, const Indices& output_padding, int64_t groups,
                            bool of_weight) {
  const stock::Geometry geometry{stride, padding, dilation, transposed, output_padding, groups};
  const Call call(grad ? &*grad : nullptr, input, weight, bias, geometry);
  if (const Reason reason = call.doubt ? call.doubt : why_left(call)) return left(reason);
  const auto ask = [&](bool sums_bias) {
    return CudaPass(call.pass(call.target(of_weight), false, sums_bias)).select(false);
  };
  // The question does not say whether the bias's gradient came with the weight's.
  const select::Selection with_bias = ask(grad && of_weight);
  return answer(with_bias.basis == select::Basis::kTiming ? with_bias : ask(false));
}

Indices explain_pad(const std::optional<Tensor>& grad, const Tensor& input, const Indices& padding,
                    int64_t rank, int64_t mode) {
  Indices found;
  const Reason reason = with_pad(grad ? &*grad : nullptr, input, padding, rank, checked_mode(mode),
                                 [&](CudaPad& pad) { found = answer(pad.select(false)); });
  return reason ? left(reason) : found;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("cuda_register_kernels() -> bool");
  library.def(
      "cuda_explain(Tensor input, Tensor weight, Tensor? bias, bool transposed, SymInt[] "
      "output_size, "
      "int[] stride, SymInt[] offset, int[] dilation, SymInt groups, int[] modes) -> int[]");
  library.impl("cuda_register_kernels", TORCH_BOX(&register_kernels));
}

TPE_CUDA_LIBRARY(_torch_pad_ext, library) {
  library.impl("cuda_explain", TORCH_BOX(&explain_layer));
  library.impl("explain_stock_convolution", TORCH_BOX(&explain_convolution));
  library.impl("explain_stock_pad", TORCH_BOX(&explain_pad));
}

}  // namespace tpe::enable
