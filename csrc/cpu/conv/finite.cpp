#include "cpu/conv/finite.h"

#include <algorithm>

#include "cpu/conv/tiling.h"
#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {

bool is_weight_finite(const ConvPlan& plan, const ConvData& data) {
  // The weight's axes as (stride, size), from the outermost in memory.
  std::vector<std::pair<Index, Index>> axes{{plan.w_x_stride, plan.groups * plan.x_channels},
                                            {plan.w_y_stride, plan.y_channels}};
  for (int a = 0; a < plan.rank; ++a) axes.push_back({plan.axes[a].w_stride, plan.axes[a].kernel});
  std::sort(axes.rbegin(), axes.rend());

  // All but the outermost axis join one run as far as they lie side by side.
  Index length = 1;
  while (axes.size() > 1 &&
         (axes.back().first == length || axes.back().first == 0 || axes.back().second == 1)) {
    length *= axes.back().first == 0 ? 1 : axes.back().second;
    axes.pop_back();
  }
  Indices strides, sizes;
  double elements = length;
  for (const auto& [stride, size] : axes)
    strides.push_back(stride), sizes.push_back(size), elements *= size;

  const char* const start = static_cast<const char*>(data.w);
  const auto all_finite = dtype_kernels(plan.number).all_finite;
  std::atomic<bool> finite{true};
  parallel(sizes[0], threads_for(elements / 4), [&](Index begin, Index end) {
    for (Index i = begin; i < end && finite; ++i) {
      for_each_index(sizes.size() - 1, sizes.data() + 1, strides.data() + 1, strides.data() + 1,
                     i * strides[0], 0, [&](Index at, Index) {
                       if (!all_finite(start + at * size_of(plan.number), length)) finite = false;
                     });
    }
  });
  return finite;
}

}  // namespace tpe::cpu
