// Moves a bias to and from a dense array of the type that sums are made in, and sums its gradient.
#pragma once

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "plan/conv.h"

namespace tpe::cpu {

// Empty if there is no bias.
template <class T>
std::vector<T> read_bias(const ConvPlan& plan, const void* bias) {
  std::vector<T> values(bias ? plan.biased_channels() : 0);
  const Run run{0, 1};
  const Index place = 0, count = values.size();
  dtype_kernels(plan.number)
      .read_pixels({&run, 1, &place, 1, plan.bias_stride, count}, bias, values.data());
  return values;
}

template <class T>
void write_bias(const ConvPlan& plan, void* bias, Index first, Index count, const T* values) {
  const Run run{first, 1};
  const Index place = 0;
  dtype_kernels(plan.number).write_pixels({&run, 1, &place, 1, 1, count}, bias, values);
}

// For the algorithms that do not fold the bias gradient into their own pass.
void sum_bias(const ConvPlan& plan, const ConvData& data);

}  // namespace tpe::cpu
