#include "bindings/stock/envelope.h"

namespace tpe {
namespace {

constexpr Index kMostStride = 8, kMostFrameStride = 512;
constexpr double kMostElements = 0x1p31;
constexpr Index kChannelBlock = 16;  // oneDNN's widest vector of channels.

}  // namespace

// It reads as a plain layer, from y to x. A transposed layer's passes are the same three kernels.
bool is_in_envelope(const Pass& pass, const StockLayer& layer) {
  const auto& [stride, padding, dilation, transposed, output_padding, groups] = layer.geometry;
  const ConvLayouts& layouts = pass.layouts;
  const Indices &w = layouts.w.sizes, y = layer.padded(layouts.y.sizes);
  const Index rank = std::ssize(stride), x_channels = w[0] / groups, y_channels = w[1];
  for (const Indices* sizes : {&layouts.x.sizes, &w, &y}) {
    double elements = 1;
    for (Index size : *sizes) elements *= size;
    if (elements >= kMostElements) return false;
  }

  bool is_strided = false, skips = false;
  for (Index a = 0; a < rank; ++a) {
    const Index reach = (w[a + 2] - 1) * dilation[a] + 1;
    // The map holds a whole window and a whole step, and a window's middle is never padding.
    if (greater(reach, stride[a]) > y[a + 2] || 2 * padding[a] > reach) return false;
    if (stride[a] > (rank == 1 ? kMostFrameStride : kMostStride)) return false;
    if (output_padding[a] >= stride[a]) return false;
    is_strided |= stride[a] > 1, skips |= stride[a] > w[a + 2];
  }
  // A stride that steps over inputs, as a pointwise layer's does, needs whole blocks of channels.
  if (skips && (x_channels % kChannelBlock != 0 || y_channels % kChannelBlock != 0)) return false;
  // A stride over a single channel is safe in a depthwise layer, and between contiguous tensors.
  const bool is_depthwise = groups > 1 && x_channels == 1 && y_channels == 1;
  return !is_strided || y_channels > 1 || is_depthwise ||
         !(is_channels_last(layouts.x) || is_channels_last(layouts.w) ||
           is_channels_last(layouts.y));
}

}  // namespace tpe
