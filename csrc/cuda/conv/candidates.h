// Our convolution kernels, as candidates for the selector.
#pragma once

#include "cuda/conv/table.h"
#include "cuda/runtime/algorithms.h"
#include "select/select.h"

namespace tpe::cuda {

struct Candidate : select::Candidate {
  // Towards w it also writes the gradient of the bias, unless that is null.
  void run(Context& context, const ConvData& data) const;

  Algorithm algorithm;
  Schedule schedule, bias;
};

// What a good library might take over a plan, with its tensors as it likes them.
double library_seconds(const ConvPlan& plan);
// One pass that reads and writes a tensor of the plan.
double pass_seconds(const ConvPlan& plan, Target tensor);

// With `has_stock`, only those that might beat stock, and only `tune()` may prefer them to it.
// Otherwise there is at least one. `tensor_cores` says whether those may multiply the plan's dtype.
select::Candidates candidates(const ConvPlan& plan, bool has_stock, bool tensor_cores,
                              const select::Wishes& wishes);

}  // namespace tpe::cuda
