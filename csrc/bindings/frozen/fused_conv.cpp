// A frozen layer's call: a convolution with its packed weight, a norm and an activation.
#include "bindings/device/cpu.h"
#include "bindings/frozen/packing.h"
#include "bindings/frozen/rows.h"
#include "cpu/conv/trim.h"

namespace tpe {
namespace {

using Optional = std::optional<Tensor>;

// Leading frames of zeros become padding here already, so that the other taps can be packed.
Tensor convolve(const Pass& pass, const Packing& packing, const cpu::Epilogue& epilogue) {
  // A plan leaves out an idle axis, and would count the next one's frames.
  const bool is_video = pass.layouts.y.rank() > 4 && pass.layouts.y.sizes[2] > 1;
  const Index frames = is_video ? cpu::zero_frames(pass.plan(), pass.first->const_data_ptr()) : 0;
  if (frames == 0 || !packing.is_finite(pass))
    return Cpu::convolve(pass, {packing.form_for(pass), 1, epilogue}).written;
  ConvArguments arguments = pass.arguments;
  ConvLayouts layouts = pass.layouts;
  arguments.offset[0] += frames, layouts.y.sizes[2] -= frames;
  const Tensor rest = view_of(*pass.first, layouts.y, frames * layouts.y.strides[2]);
  return convolve(
      {pass.target, arguments, &rest, pass.second, pass.bias, false, layouts, pass.number}, packing,
      epilogue);
}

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
  if (call.has_sums()) return convolve(call, packing, epilogue);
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
