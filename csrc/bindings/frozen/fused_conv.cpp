// A frozen layer's call: a convolution with its packed weight, a norm and an activation.
#include "bindings/device/cpu.h"
#include "bindings/frozen/packing.h"
#include "cpu/network/rows.h"

namespace tpe {
namespace {

using Optional = std::optional<Tensor>;

cpu::Row row_of(const char* name, const Optional& tensor, Index channels) {
  if (!tensor) return {};
  const Layout layout = checked_layout(name, *tensor);
  check(layout.sizes == Indices{channels}, name, " must have shape [", channels, "], got shape ",
        layout.sizes);
  const std::optional<Number> number = number_of(dtype_of(*tensor));
  check(tensor->is_cpu() && number, name, " must be a floating-point CPU tensor, got type ",
        dtype_name(*tensor));
  return {tensor->const_data_ptr(), *number, layout.strides[0]};
}

Tensor fused_conv(const Tensor& input, const Tensor& weight, const Optional& bias, bool transposed,
                  const Indices& output_size, const Indices& stride, const Indices& offset,
                  const Indices& dilation, int64_t groups, const Indices& modes,
                  const Optional& scale, const Optional& shift, const Optional& mean,
                  const Optional& variance, double eps, int64_t activation, double first,
                  double second) {
  check(input.is_cpu(), "input must be a CPU tensor, got device type ", device_of(input).first);
  check(activation >= 0 && activation < cpu::Activation::kSnake,
        "activation must be one that takes no tensor, got ", activation);
  const Packing packing(weight);
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, bias, output_size, arguments);
  const Index channels = call.layouts[call.target].sizes[1];
  const cpu::Rows rows{row_of("scale", scale, channels), row_of("shift", shift, channels),
                       row_of("mean", mean, channels), row_of("variance", variance, channels), eps};
  if (call.layouts[call.target].empty()) return run_convolution<Cpu>(call);

  std::optional<cpu::Scratch<char>> memory;
  cpu::Epilogue epilogue;
  if (rows.has_norm()) {
    memory.emplace(cpu::Rows::bytes(call.number, channels));
    epilogue = rows.epilogue(call.number, channels, memory->get());
  }
  epilogue.activation = {static_cast<cpu::Activation::Kind>(activation), first, second};
  if (call.has_sums()) return Cpu::convolve(call, {packing.form_for(call), 1, epilogue}).written;
  const Tensor output = run_convolution<Cpu>(call);
  // Only the target's side of this plan is used.
  ConvData data = call.data({output});
  data.epilogue = &epilogue;
  cpu::finish_target(call.plan(), data);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def(
      "fused_conv(Tensor input, Tensor weight, Tensor? bias, bool transposed, SymInt[] "
      "output_size, int[] stride, SymInt[] offset, int[] dilation, SymInt groups, int[] modes, "
      "Tensor? scale=None, Tensor? shift=None, Tensor? mean=None, Tensor? variance=None, float "
      "eps=0., int activation=0, float first=1., float second=0.) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("fused_conv", TORCH_BOX(&fused_conv));
}

}  // namespace tpe
