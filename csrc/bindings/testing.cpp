// What only tests and benchmarks call: they pretend to another processor, and see what has run.
#include "bindings/device/cpu_pass.h"
#include "bindings/enable/enable.h"
#include "cpu/runtime/threads.h"

namespace tpe {
namespace {

// Each of these changes the candidates, so what the selector remembers goes. -1 undoes it.

// Returns the best that this machine has.
int64_t force_instruction_set(int64_t code) {
  cpu::force_instruction_set(code), select::forget();
  return static_cast<int64_t>(cpu::best_instruction_set());
}

void force_bfloat16_units(int64_t code) { cpu::force_bfloat16_units(code), select::forget(); }

int64_t force_scheme(int64_t form) {
  const Index count = cpu::force_scheme(form);
  select::forget();
  return count;
}

// Adds "planted", which promises to be the fastest and is: it only writes zeros.
void add_wrong_candidate(select::Candidates& candidates) {
  const auto wrong =
      std::make_shared<cpu::Candidate>(static_cast<const cpu::Candidate&>(*candidates[0]));
  wrong->name = "planted", wrong->needs_timing = true;
  for (const auto& other : candidates) {
    if (!other->is_stock()) wrong->estimate = std::min(wrong->estimate, 0.9 * other->estimate);
  }
  wrong->schedule.run = [&plan = wrong->plan()](const ConvData& data) {
    const auto& [result, count] =
        plan.target == Target::kY
            ? std::pair(data.y, plan.total(&ConvAxis::y_size) * plan.y_channels)
        : plan.target == Target::kX
            ? std::pair(data.x, plan.total(&ConvAxis::x_size) * plan.x_channels)
            : std::pair(data.w, plan.total(&ConvAxis::kernel) * plan.x_channels * plan.y_channels);
    std::memset(result, 0, count * plan.groups * size_of(plan.number));
    return true;
  };
  candidates.push_back(wrong);
}

void plant_wrong_candidate(bool plants) {
  CpuPass::tamper = plants ? add_wrong_candidate : nullptr, select::forget();
}

// These two count from their last call.
int64_t fewest_tasks() { return cpu::fewest_tasks.exchange(kMaxExtent); }
int64_t pads_run() { return enable::pads_run.exchange(0); }

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_torch_pad_ext, library) {
  library.def("force_instruction_set(int code) -> int");
  library.def("force_bfloat16_units(int units) -> ()");
  library.def("force_scheme(int form) -> int");
  library.def("plant_wrong_candidate(bool plants) -> ()");
  library.def("algorithms_run() -> int");
  library.def("fewest_tasks() -> int");
  library.def("pads_run() -> int");
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CompositeExplicitAutograd, library) {
  library.impl("force_instruction_set", TORCH_BOX(&force_instruction_set));
  library.impl("force_bfloat16_units", TORCH_BOX(&force_bfloat16_units));
  library.impl("force_scheme", TORCH_BOX(&force_scheme));
  library.impl("plant_wrong_candidate", TORCH_BOX(&plant_wrong_candidate));
  library.impl("algorithms_run", TORCH_BOX(&cpu::algorithms_run));
  library.impl("fewest_tasks", TORCH_BOX(&fewest_tasks));
  library.impl("pads_run", TORCH_BOX(&pads_run));
}

}  // namespace tpe
