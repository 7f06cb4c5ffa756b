// The bias gradient is the weight gradient of a depthwise layer with one tap, whose input is ones.
#include "cuda/conv/table.h"
#include "cuda/conv/volume.h"

namespace tpe::cuda {

Schedule schedule_bias(const ConvPlan& plan) {
  // The gradient that is summed, which is x in a plain layer, takes the place of y.
  ConvPlan sums = plan;
  sums.groups = plan.biased_channels();
  sums.x_channels = sums.y_channels = 1;
  sums.y_channel_stride = plan.transposed ? plan.y_channel_stride : plan.x_channel_stride;
  sums.x_channel_stride = sums.w_y_stride = 0;
  sums.w_x_stride = 1;
  for (int a = 0; a < plan.rank; ++a) {
    const Window grad = plan.transposed ? y_window(plan.axes[a]) : x_window(plan.axes[a]);
    const Index size = grad.size;
    sums.axes[a] = {size, size, 1, 1, 1, 0, 0, grad.stride, 0, 0, size, Mode::kConstant};
  }
  const Schedule schedule = schedule_depthwise(sums).value_or(schedule_general(sums));
  return {schedule.seconds,
          [run = schedule.run, of_y = plan.transposed](Context& context, const ConvData& data) {
            run(context, {nullptr, data.bias, of_y ? data.y : data.x, nullptr});
          }};
}

}  // namespace tpe::cuda
