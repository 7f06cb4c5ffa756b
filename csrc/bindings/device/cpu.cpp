// Connects the CPU kernels to torch's dispatcher and thread pool.
#include "bindings/device/cpu_pass.h"
#include "bindings/ops/operators.h"
#include "cpu/network/plan.h"
#include "cpu/runtime/threads.h"

namespace tpe {

Index cpu::thread_count() { return cpu::works_alone ? 1 : torch::stable::get_num_threads(); }

void cpu::run_on_pool(Index count, void (*work)(Index, Index, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, 1, work, context));
}

Results Cpu::convolve(const Pass& pass, const Fused& fused) {
  CpuPass device(pass, Caller::kOurLayer, fused);
  return device.run(*device.select().candidate);
}

STABLE_TORCH_LIBRARY_IMPL(torch_pad_ext, CPU, library) { register_operators<Cpu>(library); }

}  // namespace tpe
