// A frozen layer's call: a convolution with its packed weight, a norm and an activation.
#include "bindings/device/cpu.h"
#include "bindings/frozen/packing.h"
#include "bindings/frozen/rows.h"

namespace tpe {
namespace {

using Optional = std::optional<Tensor>;

Tensor fused_conv(const Tensor& input, const Tensor& weight, const Optional& bias, bool transposed,
                  const Indices& output_size, const Indices& stride, const Indices& offset,
                  const Indices& dilation, int64_t groups, const Indices& modes,
                  const Optional& scale, const Optional& shift, const Optional& mean,
                  const Optional& variance, double eps, int64_t activation, double first,
                  double second) {
  check(input.is_cpu(), "input must be a CPU tensor, got device type ", device_of(input).first);
  const Packing packing(weight);
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, bias, output_size, arguments);
  const Index channels = call.layouts[call.target].sizes[1];
  const cpu::Rows rows = checked_norm(input, channels, scale, shift, mean, variance, eps);
  const cpu::Activation last = checked_activation(activation, first, second);
  if (call.layouts[call.target].empty()) return run_convolution<Cpu>(call);

  std::optional<cpu::Scratch<char>> memory;
  cpu::Epilogue epilogue;
  if (rows.has_norm()) {
    memory.emplace(cpu::Rows::bytes(call.number, channels));
    epilogue = rows.epilogue(call.number, channels, memory->get());
  }
  epilogue.activation = last;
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
