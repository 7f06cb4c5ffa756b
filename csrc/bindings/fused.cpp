// The operators of frozen layers: packing a weight, and a layer with its neighbours.
#include "bindings/fused.h"

#include <cmath>

#include "bindings/device/cpu.h"
#include "cpu/conv/machine.h"
#include "cpu/conv/stage.h"

#define TPE_GEOMETRY "int[] stride, SymInt[] offset, int[] dilation, SymInt groups, int[] modes"

namespace tpe {

cpu::Packed packed_bytes(const std::optional<Tensor>& packed, const Tensor& input) {
  check(input.is_cpu(), "input must be a CPU tensor, got device type ", device_of(input).first);
  if (!packed) return {};
  check(dtype_of(*packed) == ScalarType::Byte && packed->is_cpu() && packed->is_contiguous(),
        "packed must be a contiguous uint8 CPU tensor, got type ", dtype_name(*packed));
  checked_layout("packed", *packed);
  return {packed->const_data_ptr(), packed->numel()};
}

namespace {

// The packed form serves every input, so it is chosen for a typical one.
Tensor pack(const Tensor& weight, bool transposed, const Indices& stride, const Indices& offset,
            const Indices& dilation, int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  ConvLayouts layouts{{}, checked_layout("weight", weight), {}};
  const Index rank = layouts.w.rank() - 2;
  check(rank > 0, "weight must have spatial axes, got shape ", layouts.w.sizes);
  check(groups >= 1 && (layouts.w.empty() || groups <= layouts.w.sizes[0]),
        "groups must divide the first axis of weight of shape ", layouts.w.sizes, ", got ", groups);
  const auto complete = [&](const Indices& x_size, const Indices& y_size) {
    Indices sizes{1, transposed ? layouts.w.sizes[0] : layouts.w.sizes[1] * groups};
    for (Index size : transposed ? x_size : y_size) sizes.push_back(size);
    layouts[arguments.input()] = dense_layout(sizes, false);
    complete_layouts(arguments.output(), layouts, transposed ? y_size : x_size, arguments);
  };
  if (layouts.w.empty()) return allocate(weight, {{0}, {1}}, aoti_torch_dtype_uint8());
  const Indices x_size(rank, std::lround(std::pow(cpu::machine::kTypicalPositions, 1.0 / rank)));
  Indices y_size(rank, 1);
  complete(x_size, y_size);  // The strides are checked before they are used.
  for (Index a = 0; a < rank; ++a) y_size[a] = x_size[a] * stride[a];
  complete(x_size, y_size);
  const ConvPlan plan =
      plan_conv(arguments.output(), checked_number(weight), layouts, arguments, 0);
  const cpu::Packer packer(plan);
  Tensor packed = Cpu(weight).allocate({{packer.packed_bytes()}, {1}}, aoti_torch_dtype_uint8());
  if (packed.numel() > 0) packer.pack(weight.const_data_ptr(), packed.mutable_data_ptr());
  return packed;
}

// A layer with its neighbours, as cpu/conv/fusion.h describes. `affine` holds a row of scales and a
// row of shifts.
Tensor fused_conv(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias,
                  const std::optional<Tensor>& packed, std::optional<Tensor> affine,
                  std::optional<Tensor> residual, bool transposed, double input_slope,
                  double output_slope, const Indices& output_size, const Indices& stride,
                  const Indices& offset, const Indices& dilation, int64_t groups,
                  const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, bias, output_size, arguments);
  const cpu::Packed bytes = packed_bytes(packed, input);
  const Layout& layout = call.layouts[call.target];
  Cpu device(input);
  // Gives an operand the dtype and the strides that the kernels read.
  const auto conform = [&](const char* name, Tensor& tensor, const Layout& wanted, int32_t dtype) {
    const Layout given = checked_layout(name, tensor);
    check(given.sizes == wanted.sizes, name, " must have shape ", wanted.sizes, ", got shape ",
          given.sizes);
    check(tensor.is_cpu() && number_of(dtype_of(tensor)), name,
          " must be a floating-point CPU tensor, got type ", dtype_name(tensor));
    if (!has_strides_of(given, wanted) || dtype_code(tensor) != dtype) {
      Tensor copy = device.allocate(wanted, dtype);
      tensor = torch::stable::copy_(copy, tensor);
    }
    return static_cast<const char*>(tensor.const_data_ptr());
  };
  cpu::Epilogue epilogue;
  epilogue.activation.first = output_slope;
  if (affine) {
    const Index channels = layout.sizes[1];
    const int32_t wide =
        call.number == Number::kFloat64 ? dtype_code(input) : aoti_torch_dtype_float32();
    const char* rows = conform("affine", *affine, {{2, channels}, {channels, 1}}, wide);
    epilogue.scale = rows, epilogue.shift = rows + channels * cpu::sum_size(call.number);
  }
  if (residual) {
    check_matches("residual", *residual, input);
    epilogue.residual = conform("residual", *residual, layout, dtype_code(input));
  }
  if (call.has_sums()) return device.convolve(call, {bytes, input_slope, epilogue}).written;
  Tensor output = run_convolution<Cpu>(call);
  if (layout.empty()) return output;
  // Only the target's side of this plan is used.
  ConvData data = call.data({output});
  data.epilogue = &epilogue;
  cpu::finish_target(call.plan(), data);
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("pack(Tensor weight, bool transposed, " TPE_GEOMETRY ") -> Tensor");
  library.def(
      "fused_conv(Tensor input, Tensor weight, Tensor? bias, Tensor? packed, Tensor? affine, "
      "Tensor? residual, bool transposed, float input_slope, float output_slope, SymInt[] "
      "output_size, " TPE_GEOMETRY ") -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("fused_conv", TORCH_BOX(&fused_conv));
}

}  // namespace tpe
