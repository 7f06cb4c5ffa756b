#include "cuda/runtime/reduce.cuh"

namespace tpe::cuda {
namespace {

template <class S>
__global__ void __launch_bounds__(kThreads)
    add_partials_kernel(const Teams teams, const Sum<S>* __restrict__ partials, int splits,
                        Index count, S* __restrict__ output) {
  const Index item = teams.item();
  Sum<S> sum[1] = {};
  if (item < count) {
#pragma unroll 4
    for (int s = teams.lane(); s < splits; s += teams.lanes) sum[0] += partials[s * count + item];
  }
  if (teams.reduce(sum) && item < count) output[item] = from_sum<S>(sum[0]);
}

}  // namespace

void add_partials(Context& context, Number number, const void* partials, Index splits, Index count,
                  void* output) {
  // A thread takes four terms before another joins it.
  Teams teams(count, ceil_div(splits, 4), false);
  teams.splits = 1;
  with_number(number, [&](auto zero) {
    using S = decltype(zero);
    launch(context, add_partials_kernel<S>, teams.grid<Sum<S>, 1>(), teams,
           static_cast<const Sum<S>*>(partials), static_cast<int>(splits), count,
           static_cast<S*>(output));
  });
}

}  // namespace tpe::cuda
