// Connects the CPU kernels to torch's dispatcher, allocator and thread pool.
#include "bindings/device/cpu.h"
#include "bindings/fused.h"
#include "bindings/ops/operators.h"
#include "bindings/stock/hand_off.h"
#include "cpu/conv/conv.h"
#include "cpu/conv/fusion.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/threads.h"

namespace tpe {

Index cpu::thread_count() { return torch::stable::get_num_threads(); }

void cpu::run_on_pool(Index count, void (*work)(Index, Index, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, context));
}

Tensor Cpu::convolve(const ConvCall& call, cpu::Packed packed, double input_slope,
                     const cpu::Epilogue& epilogue) {
  ConvPlan plan = call.plan();
  plan.input_slope = input_slope;
  const cpu::Choice choice(plan, packed);
  std::optional<Tensor> stocks;
  if (const auto layer = hand_off(call.layouts, call.arguments, choice))
    stocks = run_in_stock(call, *layer, input_slope);
  Tensor output = stocks ? *stocks : allocate(call.layouts[call.target], dtype_code(input));
  ConvData data = call.data(output);
  data.epilogue = epilogue.is_idle() ? nullptr : &epilogue;
  stocks ? cpu::finish_target(plan, data) : choice.run(data);
  return output;
}

void Cpu::convolve(const WeightCall& call) {
  const cpu::Choice choice(call.plan);
  const auto layer = hand_off(call.layouts, call.arguments, choice);
  if (!layer || !run_in_stock(call, *layer)) choice.run(call.data);
}

namespace {

// The algorithm, instruction set, scratch bytes and estimated cycles of a layer. The algorithm is
// -1 where stock makes the call.
Indices explain(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& packed,
                bool transposed, const Indices& output_size, const Indices& stride,
                const Indices& offset, const Indices& dilation, int64_t groups,
                const Indices& modes) {
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, std::nullopt, output_size, arguments);
  const Index instruction_set = static_cast<Index>(cpu::instruction_set());
  if (!call.has_sums()) return {0, instruction_set, 0, 0};
  const ConvPlan plan = call.plan();
  const cpu::Choice choice(plan, packed_bytes(packed, input));
  if (hand_off(call.layouts, arguments, choice)) return {-1, instruction_set, 0, 0};
  return {choice.algorithm(), instruction_set, choice.scratch_bytes(),
          static_cast<Index>(std::min<double>(choice.cycles(), kMaxExtent))};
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
  forced_maker = algorithm < 0 ? Maker::kFaster : Maker::kOurs;
  return static_cast<int64_t>(cpu::best_instruction_set());
}

// Hands stock every call that it can make, until the next `force`.
void force_stock() { forced_maker = Maker::kStock; }

void keep_calls(bool keeps) { keeps_calls = keeps; }

// Since the last call.
int64_t fewest_tasks() { return cpu::fewest_tasks.exchange(kMaxExtent); }

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_pad_ext, CPU, library) { register_operators<Cpu>(library); }

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("explain", TORCH_BOX(&explain));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("force", TORCH_BOX(&force));
  library.impl("force_stock", TORCH_BOX(&force_stock));
  library.impl("keep_calls", TORCH_BOX(&keep_calls));
  library.impl("allow_winograd", TORCH_BOX(&cpu::allow_winograd));
  library.impl("force_bfloat16_units", TORCH_BOX(&cpu::force_bfloat16_units));
  library.impl("fewest_tasks", TORCH_BOX(&fewest_tasks));
  library.impl("force_scheme", TORCH_BOX(&cpu::force_scheme));
  library.impl("algorithm_names", TORCH_BOX(&algorithm_names));
  library.impl("algorithms_run", TORCH_BOX(&cpu::algorithms_run));
}

}  // namespace tpe
