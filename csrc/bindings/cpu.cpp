// Connects the CPU kernels to torch's dispatcher, allocator and thread pool.
#include <cmath>

#include "bindings/operators.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/machine.h"
#include "cpu/pad/pad.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace tpe {

Index cpu::thread_count() { return torch::stable::get_num_threads(); }

void cpu::run_on_pool(Index count, void (*work)(Index, Index, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, context));
}

namespace {

struct Cpu {
  explicit Cpu(const Tensor& input) : input(input) {}

  Tensor allocate(const Layout& layout, int32_t dtype) {
    Tensor tensor = tpe::allocate(input, layout, dtype);
    cpu::prefer_huge_pages(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size());
    return tensor;
  }

  static constexpr auto pad = cpu::pad;
  static constexpr auto pad_adjoint = cpu::pad_adjoint;
  void convolve(const ConvPlan& plan, const ConvData& data) { cpu::Choice(plan, packed).run(data); }

  const Tensor& input;
  cpu::Packed packed;
};

cpu::Packed packed_bytes(const Tensor& packed, const Tensor& input) {
  check(dtype_of(packed) == ScalarType::Byte && packed.is_cpu() && packed.is_contiguous(),
        "packed must be a contiguous uint8 CPU tensor, got type ", dtype_name(packed));
  check(input.is_cpu(), "input must be a CPU tensor, got device type ", device_of(input).first);
  return {packed.const_data_ptr(), packed.numel()};
}

Tensor pack(const Tensor& weight, const Indices& stride, const Indices& offset,
            const Indices& dilation, int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes};
  ConvLayouts layouts{{}, layout_of(weight), {}};
  check(layouts.w.rank() > 2, "weight must have spatial axes, got shape ", layouts.w.sizes);
  // The packed form serves every input, so it is chosen for a typical one.
  const Index rank = layouts.w.rank() - 2;
  Indices sizes(rank + 2, std::lround(std::pow(cpu::machine::kTypicalPositions, 1.0 / rank)));
  sizes[0] = 1, sizes[1] = layouts.w.sizes[0];
  layouts.x = dense_layout(sizes, false);
  Indices outputs(rank, 1);
  complete_layouts(Target::kY, layouts, outputs, arguments);
  for (Index a = 0; a < rank; ++a) outputs[a] = sizes[a + 2] * stride[a];
  complete_layouts(Target::kY, layouts, outputs, arguments);
  const ConvPlan plan = plan_conv(Target::kY, checked_number(weight), layouts, arguments, 0);
  const cpu::Choice choice(plan, cpu::Choice::ToPack{});
  Tensor packed = Cpu(weight).allocate({{choice.packed_bytes()}, {1}}, aoti_torch_dtype_uint8());
  if (packed.numel() > 0) choice.pack(weight.const_data_ptr(), packed.mutable_data_ptr());
  return packed;
}

Tensor conv_transpose_packed(const Tensor& input, const Tensor& weight,
                             const std::optional<Tensor>& bias, const Tensor& packed,
                             const Indices& output_size, const Indices& stride,
                             const Indices& offset, const Indices& dilation, int64_t groups,
                             const Indices& modes) {
  Cpu device(input);
  device.packed = packed_bytes(packed, input);
  return run_conv_transpose(device, input, weight, bias, output_size,
                            {stride, offset, dilation, groups, modes});
}

// The algorithm, instruction set and scratch bytes of a `conv_transpose`.
Indices explain(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& packed,
                const Indices& output_size, const Indices& stride, const Indices& offset,
                const Indices& dilation, int64_t groups, const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes};
  ConvLayouts layouts;
  const Number number = check_conv_transpose(input, weight, {}, output_size, arguments, layouts);
  const Index instruction_set = static_cast<Index>(cpu::instruction_set());
  if (layouts.x.empty() || layouts.y.empty()) return {0, instruction_set, 0};
  const ConvPlan plan = plan_conv(Target::kY, number, layouts, arguments, 0);
  const cpu::Choice choice(plan, packed ? packed_bytes(*packed, input) : cpu::Packed{});
  return {choice.algorithm(), instruction_set, choice.scratch_bytes()};
}

// The names as characters, each followed by a space, since the stable ABI leaks strings.
Indices algorithm_names() {
  Indices text;
  for (std::string_view name : cpu::algorithm_names()) {
    text.insert(text.end(), name.begin(), name.end());
    text.push_back(' ');
  }
  return text;
}

// -1 restores the usual choice. Returns the best instruction set that this machine has.
int64_t force(int64_t instruction_set, int64_t algorithm) {
  cpu::force_instruction_set(instruction_set);
  cpu::force_algorithm(algorithm);
  return static_cast<int64_t>(cpu::best_instruction_set());
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_pad_ext, CPU, library) { register_operators<Cpu>(library); }

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("pack", TORCH_BOX(&pack));
  library.impl("conv_transpose_packed", TORCH_BOX(&conv_transpose_packed));
  library.impl("explain", TORCH_BOX(&explain));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("force", TORCH_BOX(&force));
  library.impl("algorithm_names", TORCH_BOX(&algorithm_names));
  library.impl("algorithms_run", TORCH_BOX(&cpu::algorithms_run));
}

}  // namespace tpe
