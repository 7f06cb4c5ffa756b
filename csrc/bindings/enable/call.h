// A call of `aten::convolution` or its backward operator, on any device, and the kernels that take
// the place of those and of the pads.
#pragma once

#include "bindings/enable/enable.h"
#include "bindings/ops/pass.h"
#include "bindings/stock/stock.h"
#include "select/settings.h"

namespace tpe::enable {

class Call {
 public:
  // `grad` is null in the forward pass.
  Call(const Tensor* grad, const Tensor& input, const Tensor& weight,
       const std::optional<Tensor>& bias, const stock::Geometry& geometry)
      : grad(grad),
        input(input),
        weight(weight),
        bias(bias && bias->defined() ? &*bias : nullptr),
        geometry(geometry),
        doubt(check_arguments()) {}

  // The rest is for a call without a doubt.

  // Whether stock sees its tensors as channels-last. It sees a 1-D layer as one of height 1.
  bool is_seen_channels_last() const;
  // `torch.jit.trace` records not `aten::convolution`, but the operator that stock's kernel calls.
  bool is_traced() const;
  // The output or, with `grad`, one of the two gradients.
  Target target(bool of_weight) const {
    return !grad ? arguments.output() : of_weight ? Target::kW : arguments.input();
  }
  // The pass whose result is channels-last, or else contiguous.
  Pass pass(Target target, bool channels_last, bool sums_bias = false) const;

  const Tensor* const grad;
  const Tensor &input, &weight;
  const Tensor* const bias;
  const stock::Geometry& geometry;
  ConvArguments arguments;
  Indices output_sizes;
  // Not null for a call that stock may refuse, or that our kernels cannot make.
  const Reason doubt;

 private:
  Reason check_arguments();
};

// A device's part: the results of one pass, or nothing if stock is to make it.
using Attempt = std::optional<Results> (*)(const Call& call, Target target, bool sums_bias);

void convolution(StableIValue* stack, Attempt attempt);
void convolution_backward(StableIValue* stack, Attempt attempt);

template <auto kKernel, Attempt kAttempt>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  kKernel(stack, kAttempt);
}

template <Attempt kAttempt>
void register_convolutions(Library& library) {
  library.impl("convolution", &platform::for_torch<boxed<convolution, kAttempt>>);
  library.impl("convolution_backward", &platform::for_torch<boxed<convolution_backward, kAttempt>>);
}

// The same for a reflection or replication. `grad` is null in the forward pass.
using PadAttempt = std::optional<Tensor> (*)(const Tensor* grad, const Tensor& input,
                                             const Indices& padding, Index rank, Mode mode);

void mirroring_pad(StableIValue* stack, PadAttempt attempt, Mode mode, Index rank, bool backward);

template <PadAttempt kAttempt, Mode kMode, Index kRank, bool kBackward>
void boxed_pad(StableIValue* stack, uint64_t, uint64_t) {
  mirroring_pad(stack, kAttempt, kMode, kRank, kBackward);
}

template <PadAttempt kAttempt, Mode kMode, Index... kRanks>
void register_mode(Library& library) {
  (library.impl(stock::pad_name(kMode, kRanks, false).c_str(),
                &platform::for_torch<boxed_pad<kAttempt, kMode, kRanks, false>>),
   ...);
  (library.impl(stock::pad_name(kMode, kRanks, true).c_str(),
                &platform::for_torch<boxed_pad<kAttempt, kMode, kRanks, true>>),
   ...);
}

template <PadAttempt kAttempt>
void register_pads(Library& library) {
  register_mode<kAttempt, Mode::kReflect, 1, 2, 3>(library);
  register_mode<kAttempt, Mode::kReplicate, 1, 2, 3>(library);
}

void register_cpu_pads(Library& library);

}  // namespace tpe::enable
