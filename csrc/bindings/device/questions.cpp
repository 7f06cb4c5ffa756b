// What Python asks about a call on the CPU, without making it.
#include "bindings/device/answer.h"
#include "bindings/device/cpu_pass.h"
#include "bindings/frozen/packing.h"
#include "cpu/pad/stock.h"

#define TPE_GEOMETRY "int[] stride, SymInt[] offset, int[] dilation, SymInt groups, int[] modes"

namespace tpe {
namespace {

// What our autograd, which is written in Python, adds to a layer's training step.
constexpr double kAutogradSeconds = 70e-6;
// Under `tune()`, a step that is estimated to take longer goes to our operators, to be timed.
constexpr double kLongestUntimed = 10 * kAutogradSeconds;

Indices explain(const Tensor& input, const Tensor& weight, bool transposed,
                const Indices& output_size, const Indices& stride, const Indices& offset,
                const Indices& dilation, int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, std::nullopt, output_size, arguments);
  if (!call.has_sums()) return answer("direct");
  const Packing packing(weight);
  return answer(CpuPass(call, Caller::kOurLayer, {packing.form_for(call)}).select(false));
}

// Whether Python should call stock itself, and so skip our operator and its autograd. Stock must be
// a candidate for every pass, and ours must save less than that costs. The answer is the basis,
// stock's `padding` and `output_padding`, and the widths of a pad before it, or else is empty.
Indices stock_call(const Tensor& input, const Tensor& weight, bool trains, bool transposed,
                   const Indices& output_size, const Indices& stride, const Indices& offset,
                   const Indices& dilation, int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, std::nullopt, output_size, arguments);
  const auto layer = as_stock_layer(call.layouts, arguments);
  if (!call.has_sums() || !layer) return {};
  for (Target given : {call.source(), Target::kW}) {  // They reach stock as they are.
    if (call.layouts[given].strides != usual_layout(call.layouts[given]).strides) return {};
  }
  const Indices &padding = layer->geometry.padding, &extra = layer->geometry.output_padding;
  const ConvArguments after_pad{stride,    padding, dilation, groups, Indices(modes.size()),
                                transposed};
  Pass pass{call.target,  after_pad, nullptr,      nullptr,
            std::nullopt, false,     call.layouts, call.number};
  Layout& padded = pass.layouts[call.source()];
  padded = dense_layout(layer->padded(padded.sizes), is_channels_last(padded));
  double saved = 0, seconds = 0;
  Indices found;
  for (Target target : {Target::kX, Target::kY, Target::kW}) {
    if (!trains && target != call.target) continue;
    pass.target = target;
    const select::Selection selection = CpuPass(pass, Caller::kOurLayer).select(false);
    saved += selection.saved, seconds += std::max(selection.candidate->estimate, 0.0);
    // A tiny layer is over before a padded copy would be made.
    if (!layer->widths.empty() && selection.candidate->name == "direct") return {};
    if (target == call.target) found = {static_cast<Index>(selection.basis)};
  }
  if (saved > (trains ? kAutogradSeconds : 0)) return {};
  if (select::settings().tunes && (!trains || seconds > kLongestUntimed)) return {};
  for (const Indices* list : {&padding, &extra, &layer->widths})
    found.insert(found.end(), list->begin(), list->end());
  return found;
}

// For a pad that stock can make with these widths.
bool stock_pads(const Tensor& input, const Indices& widths, bool mirrors, bool has_gradient,
                bool may_save) {
  const Layout layout = layout_of(input);
  check(std::ssize(widths) <= 2 * layout.rank(), "widths are for too many axes, got ", widths);
  const Index forced = select::settings().forced;
  if (forced && forced != select::code_of(select::kStock)) return false;
  return cpu::is_stock_faster(
      {layout, static_cast<Index>(input.element_size()), widths, mirrors, has_gradient, may_save});
}

// As characters, each followed by a space.
Indices algorithm_names() {
  Indices text;
  for (std::string_view name : cpu::algorithm_names()) {
    text.insert(text.end(), name.begin(), name.end());
    text.push_back(' ');
  }
  return text;
}

int64_t instruction_set() { return static_cast<int64_t>(cpu::instruction_set()); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def(
      "explain(Tensor input, Tensor weight, bool transposed, SymInt[] "
      "output_size, " TPE_GEOMETRY ") -> int[]");
  library.def(
      "stock_call(Tensor input, Tensor weight, bool trains, bool transposed, SymInt[] "
      "output_size, " TPE_GEOMETRY ") -> int[]");
  library.def(
      "stock_pads(Tensor input, int[] widths, bool mirrors, bool has_gradient, bool may_save) -> "
      "bool");
  library.def("algorithm_names() -> int[]");
  library.def("instruction_set() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("explain", TORCH_BOX(&explain));
  library.impl("stock_call", TORCH_BOX(&stock_call));
  library.impl("stock_pads", TORCH_BOX(&stock_pads));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("algorithm_names", TORCH_BOX(&algorithm_names));
  library.impl("instruction_set", TORCH_BOX(&instruction_set));
}

}  // namespace tpe
