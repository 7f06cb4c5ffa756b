// The convolution algorithms. Each makes a `Schedule` for a plan, or nothing if it cannot take it.
// The modes never continue the tensor that is written.
#pragma once

#include <functional>
#include <optional>

#include "cpu/network/rows.h"
#include "cuda/runtime/context.h"
#include "plan/conv.h"

namespace tpe::cuda {

// The estimates are for a GPU of about an A100's size, and none has been fitted. They only decide
// which algorithms `tune()` tries, and which of ours makes a call that stock cannot.
constexpr double kLaunchSeconds = 4e-6, kBytesPerSecond = 1.5e12;
// Its SMs, and the instructions that one of them issues in a second, for blocks of `kThreads`.
constexpr double kProcessors = 108, kBlockInstructionsPerSecond = 0.7e9;

struct Schedule {
  double seconds;
  std::function<void(Context&, const ConvData&)> run;
};

// The seconds of a launch whose threads each run so many instructions.
inline double launch_seconds(double blocks, double instructions) {
  return kLaunchSeconds + (blocks / kProcessors + 1) * instructions / kBlockInstructionsPerSecond;
}

// Towards x or y, with blocks of `rows` by `columns` sums. It needs `Abilities::tensor_cores`, and
// multiplies float32 as TF32.
std::optional<Schedule> schedule_implicit_gemm(const ConvPlan& plan, int rows, int columns);
// Towards w, these two leave the bias alone, and read a null x as ones.
std::optional<Schedule> schedule_depthwise(const ConvPlan& plan);
Schedule schedule_general(const ConvPlan& plan);

// Sums the gradient of the bias, for a plan towards w.
Schedule schedule_bias(const ConvPlan& plan);

// Takes a dense target through the epilogue, in place. The epilogue is for tensors of fewer than
// `kMaxCount32` elements that are not float64, and has no residual and no snake.
void finish_target(Context& context, const ConvPlan& plan, const ConvData& data);
// Gives the epilogue the scale and the shift that make this norm, in the context's workspace.
void fold_norm(Context& context, const cpu::Rows& norm, Index channels, cpu::Epilogue& epilogue);

}  // namespace tpe::cuda
