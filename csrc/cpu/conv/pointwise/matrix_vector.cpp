// `matrix_vector`: a kernel of one tap on a few positions, as in squeeze-and-excitation, towards x.
// Each result is the dot product of a position's channels and a row of the weight, both as they
// lie, so the weight is read once and nothing is packed.
#include "cpu/conv/algorithm.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/fusion.h"
#include "cpu/conv/trim.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {
namespace {

using namespace machine::matrix_vector;

// No zero stands in for a term, so results that are not finite are right.
template <class T>
bool run(const ConvPlan& plan, double cycles, const ConvData& data) {
  const ConvAxis& axis = plan.axes[0];
  const T *const bias = static_cast<const T*>(data.bias), *weight = static_cast<const T*>(data.w);
  T* const x = static_cast<T*>(data.x);
  const KRange range{0, 0, plan.y_channels};
  const Run positions{0, axis.x_size};
  const auto multiply = [&](Index begin, Index end) {
    const Index first = begin * kBlockChannels;
    const Index count = lesser(end * kBlockChannels, plan.x_channels) - first;
    for (Index p = 0; p < axis.x_size; ++p) {
      T* const row = x + p * axis.x_stride;
      for (Index c = first; c < first + count; ++c) row[c] = bias ? bias[c * plan.bias_stride] : 0;
    }
    math_kernels<T>().dots({axis.x_size, count, static_cast<const T*>(data.y), nullptr,
                            axis.y_stride, weight + first * plan.w_x_stride, plan.w_x_stride,
                            &range, 1, x + first, axis.x_stride});
    if (!data.epilogue) return;
    finish_pixels(*data.epilogue, plan.number, x, &positions, 1, axis.x_stride, first, count);
  };
  // In a whole model the weight comes from far away, and each core fetches at its own rate.
  const double bytes = sizeof(T) * plan.x_channels * plan.y_channels;
  const Index threads = threads_for(std::max(cycles, 2 * machine::kFarByteCycles * bytes));
  parallel(ceil_div(plan.x_channels, kBlockChannels), threads, multiply);
  return true;
}

}  // namespace

std::optional<Schedule> schedule_matrix_vector(const Request& request) {
  const ConvPlan plan = flattened(request.plan, 0);
  const Index positions = plan.axes[0].x_size;
  if (plan.target != Target::kX || plan.rank > 1 || positions > kMostPositions ||
      size_of(plan.number) < sum_size(plan.number) || plan.groups > 1 || plan.input_slope != 1 ||
      plan.x_channel_stride != 1 || plan.y_channel_stride != 1 || plan.w_y_stride != 1) {
    return {};
  }
  const double cycles =
      kSetupCycles + dots_cycles(plan.number, positions, plan.x_channels, plan.y_channels, 1);
  return Schedule{cycles, 0, 0, [plan, cycles](const ConvData& data) {
                    return plan.number == Number::kFloat64 ? run<double>(plan, cycles, data)
                                                           : run<float>(plan, cycles, data);
                  }};
}

}  // namespace tpe::cpu
