// One pass of one layer, with its arguments checked. Every route hands this to a device.
#pragma once

#include "bindings/tensor.h"
#include "plan/conv.h"

namespace tpe {

struct Results {
  Tensor written;
  std::optional<Tensor> bias_gradient;
};

struct Pass {
  // The two tensors that are read, in the operator's order: the input and the weight, the output's
  // gradient and the weight, or the input and the output's gradient.
  Target source() const {
    return target == arguments.input() ? arguments.output() : arguments.input();
  }
  Target factor() const { return target == Target::kW ? arguments.output() : Target::kW; }

  bool has_sums() const { return !layouts.x.empty() && !layouts.y.empty(); }
  Index bias_stride() const { return bias ? bias->stride(0) : 1; }
  // The most terms of one of its sums.
  double terms() const {
    return target == Target::kW ? first->numel() / first->size(1)
                                : second->numel() / layouts[target].sizes[1];
  }
  ConvPlan plan() const { return plan_conv(target, number, layouts, arguments, bias_stride()); }

  template <class Device>
  Results allocate(Device& device) const {
    Results results{device.allocate(layouts[target], dtype_code(*first))};
    if (sums_bias) {
      const Index channels = layouts[arguments.output()].sizes[1];
      results.bias_gradient = device.allocate({{channels}, {1}}, dtype_code(*first));
    }
    return results;
  }

  ConvData data(const Results& results) const { return data(results, *first, *second); }
  // With other tensors in the place of the two that are read.
  ConvData data(const Results& results, const Tensor& read, const Tensor& by) const {
    const auto address = [&](Target which) {
      if (which == target) return results.written.mutable_data_ptr();
      return readable(which == source() ? read : by);
    };
    return {address(Target::kX), address(Target::kW), address(Target::kY),
            sums_bias ? results.bias_gradient->mutable_data_ptr()
            : bias    ? readable(*bias)
                      : nullptr};
  }

  Target target;
  const ConvArguments& arguments;
  // The source and the factor. They may be null in a pass that is only asked about.
  const Tensor *first, *second;
  std::optional<Tensor> bias;  // It is added to a layer's output.
  bool sums_bias = false;      // Whether the bias's gradient comes with the weight's.
  ConvLayouts layouts;         // The target's is the one that its result must have.
  Number number;
};

}  // namespace tpe
