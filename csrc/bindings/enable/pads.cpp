// `enable`'s kernels for the reflection and replication pads, and for their backward operators.
#include "bindings/device/answer.h"
#include "bindings/device/cpu.h"
#include "bindings/enable/call.h"
#include "bindings/stock/hand_off.h"

namespace tpe::enable {
namespace {

// Whether both stock and we pad this dtype, or sum its gradient.
bool is_shared(ScalarType dtype, bool backward) {
  using enum ScalarType;
  if (number_of(dtype) || dtype == ComplexFloat || dtype == ComplexDouble) return true;
  return !backward &&
         (dtype == Byte || dtype == Char || dtype == Short || dtype == Int || dtype == Long);
}

// `grad` is null in the forward pass.
Reason why_left(const Tensor* grad, const Tensor& input, const Indices& padding, Index rank,
                Mode mode) {
  if (!input.defined() || (grad && !grad->defined())) return "an undefined tensor";
  if (!is_shared(dtype_of(input), grad)) return "its dtype";
  const auto sizes = input.sizes();
  Indices padded(sizes.begin(), sizes.end());
  const Index axes = std::ssize(padded);
  if (std::ssize(padding) != 2 * rank || axes <= rank || axes > rank + 2) return "its arguments";
  if (input.numel() == 0) return "an empty tensor";
  for (Index pair = 0; pair < rank; ++pair) {
    Index& size = padded[axes - 1 - pair];
    const Index before = padding[2 * pair], after = padding[2 * pair + 1];
    const Index most = mode == Mode::kReflect ? size - 1 : stock::kMaxExtent;
    if (greater(before, after) > most || lesser(before, after) <= -size) return "its widths";
    if (size + lesser(before, 0) + lesser(after, 0) < 1) return "its widths";
    size += before + after;
  }
  if (grad && (dtype_code(*grad) != dtype_code(input) || layout_of(*grad).sizes != padded)) {
    return "its arguments";
  }
  return select::settings().forced == select::code_of(select::kStock) ? "it is forced" : nullptr;
}

// It is also empty if memory ran out, which stock reports in its own words.
std::optional<Tensor> attempt(const Tensor* grad, const Tensor& input, const Indices& padding,
                              Index rank, Mode mode) {
  if (why_left(grad, input, padding, rank, mode)) return std::nullopt;
  const Layout layout = grad ? layout_of(input) : checked_layout("input", input);
  if (grad) checked_layout("grad_output", *grad);
  const bool channels_last = is_channels_last(layout);
  const Indices modes(rank, static_cast<Index>(mode));
  pads_run.fetch_add(1, std::memory_order_relaxed);
  try {
    const Tensor result = grad ? pad_adjoint<Cpu>(*grad, padding, modes)
                               : pad<Cpu>(input, padding, modes, 0, 0, std::nullopt);
    const auto sizes = result.sizes();
    return with_layout<Cpu>(result, dense_layout({sizes.begin(), sizes.end()}, channels_last));
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

Indices explain(const std::optional<Tensor>& grad, const Tensor& input, const Indices& padding,
                int64_t rank, int64_t mode) {
  check(rank >= 1 && rank <= 3, "rank must be 1, 2 or 3, got ", rank);
  const Reason reason = why_left(grad ? &*grad : nullptr, input, padding, rank, checked_mode(mode));
  return answer(reason ? std::string("aten: ") + reason : "copy");
}

}  // namespace

void register_cpu_pads(Library& library) { register_pads<attempt>(library); }

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def(
      "explain_stock_pad(Tensor? grad, Tensor input, int[] padding, int rank, int mode) -> int[]");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("explain_stock_pad", TORCH_BOX(&explain));
}

}  // namespace tpe::enable
