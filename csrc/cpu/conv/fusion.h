// Applies an `Epilogue` to results that have been stored.
//
// A leaky ReLU on the input is `ConvPlan::input_slope`, and is applied by staging.
#pragma once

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

// For the whole target, in the algorithms that do not store it block by block.
void finish_target(const ConvPlan& plan, const ConvData& data);

}  // namespace tpe::cpu
