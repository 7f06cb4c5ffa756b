// Applies an `Epilogue` to results that have been stored.
//
// A leaky ReLU on the input is `ConvPlan::input_slope`, and is applied by staging.
#pragma once

#include <limits>

#include "cpu/runtime/instruction_set.h"
#include "plan/conv.h"

namespace tpe::cpu {

// For a block of a channels-last `result`: the channels [channel, channel + channels) of some runs
// of positions, which lie `stride` elements apart. A run's offset is that of its channel 0.
inline void finish_pixels(const Epilogue& epilogue, Number number, void* result, const Run* runs,
                          Index count, Index stride, Index channel, Index channels) {
  const Index bytes = channel * size_of(number);
  dtype_kernels(number).finish({static_cast<char*>(result) + bytes,
                                epilogue.moved(bytes, channel * sum_size(number)), runs, count,
                                stride, 1, channels});
}

// What a kernel applies in its registers, which is all but an activation that is no clamp, and what
// is left for `finish_pixels`.
struct SplitEpilogue {
  SplitEpilogue(const Epilogue* whole, bool adds_early) {
    if (!whole) return;
    early = late = *whole;
    Activation& activation = early.activation;
    if (activation.kind == Activation::kLeakyRelu && activation.first == 0) {
      activation = {Activation::kClamp, 0, std::numeric_limits<double>::infinity()};
    }
    late.scale = late.shift = nullptr;
    (adds_early ? late : early).residual = nullptr;
    (activation.kind == Activation::kClamp && !late.residual ? late : early).activation = {};
  }

  Epilogue early, late;
};

// For the whole target, in the algorithms that do not store it block by block.
void finish_target(const ConvPlan& plan, const ConvData& data);

}  // namespace tpe::cpu
