// The two passes around cuDNN's channels-last kernels. On a contiguous tensor stock pads, converts,
// convolves, converts back and adds the bias, in five passes. With these it takes three.
#pragma once

#include "cuda/conv/table.h"
#include "plan/layout.h"

namespace tpe::cuda {

// Whether the passes can take a tensor of this shape, which has up to three spatial axes. Its
// channels must be whole packs of 16 bytes, as cuDNN's tensor-core kernels want too.
bool can_change_layout(Number number, const Indices& sizes);

// Whether `pad_to_channels_last` can take these. `widths` and `modes` are as a pad's, or empty.
bool can_pad_to_channels_last(Number number, const Layout& layout, const Indices& widths,
                              const Indices& modes);
void pad_to_channels_last(Context& context, Number number, const Layout& layout,
                          const Indices& widths, const Indices& modes, const void* from, void* to);

// From a dense channels-last tensor of these sizes to the plan's contiguous target, through the
// bias and the epilogue.
void to_channels_first(Context& context, const Indices& sizes, const void* from,
                       const ConvPlan& plan, const ConvData& data);

}  // namespace tpe::cuda
