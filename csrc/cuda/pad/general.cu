// Padding and its adjoint for any plan: a thread for each element written, with 64-bit indices.
#include "cuda/pad/pad.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/numbers.cuh"

namespace tpe::cuda {
namespace {

template <class Unit>
__global__ void __launch_bounds__(kThreads)
    pad_general_kernel(const __grid_constant__ PadPlan plan, Index count, const Unit fill,
                       const Unit* __restrict__ plain, Unit* __restrict__ padded) {
  const Index index = thread_index<Index>();
  if (index >= count) return;
  Index rest = index, offset = 0;
  for (int a = plan.rank - 1; a >= 0; --a) {
    const PadAxis& axis = plan.axes[a];
    const Index source = axis.run(rest % axis.padded_size).first;
    if (source < 0) {
      padded[index] = fill;
      return;
    }
    rest /= axis.padded_size;
    offset += source * axis.plain_stride;
  }
  padded[index] = plain[offset];
}

template <class S>
__global__ void __launch_bounds__(kThreads)
    adjoint_general_kernel(const __grid_constant__ PadPlan plan, Index count,
                           const S* __restrict__ padded, S* __restrict__ plain) {
  const Index index = thread_index<Index>();
  if (index >= count) return;
  Sum<S> sum = 0;
  // `which` has a digit for each axis, that picks one of the element's images there.
  for (Index which = 0, total = 1; which < total; ++which) {
    Index rest = index, digits = which, offset = 0;
    total = 1;
    for (int a = plan.rank - 1; a >= 0; --a) {
      const PadAxis& axis = plan.axes[a];
      const auto [upright, mirrored] = axis.images(rest % axis.plain_size);
      const Index images = upright.count + mirrored.count;
      total *= images;
      if (total == 0) break;
      const Index digit = digits % images;
      rest /= axis.plain_size;
      digits /= images;
      offset += axis.padded_stride *
                (digit < upright.count ? upright.first + digit * upright.step
                                       : mirrored.first + (digit - upright.count) * mirrored.step);
    }
    if (total > 0) sum += to_sum(padded[offset]);
  }
  plain[index] = from_sum<S>(sum);
}

}  // namespace

void pad_general(Context& context, const PadCall& call) {
  const Index count = count_of(call.plan, &PadAxis::padded_size);
  with_unit(call.element_size, [&](auto fill) {
    using Unit = decltype(fill);
    std::memcpy(&fill, call.fill.bytes, sizeof fill);
    launch(context, pad_general_kernel<Unit>, threads_for(count), call.plan, count, fill,
           static_cast<const Unit*>(call.plain), static_cast<Unit*>(call.padded));
  });
}

void adjoint_general(Context& context, const AdjointCall& call) {
  const Index count = count_of(call.plan, &PadAxis::plain_size);
  with_number(call.number, [&](auto zero) {
    using S = decltype(zero);
    launch(context, adjoint_general_kernel<S>, threads_for(count), call.plan, count,
           static_cast<const S*>(call.padded), static_cast<S*>(call.plain));
  });
}

}  // namespace tpe::cuda
