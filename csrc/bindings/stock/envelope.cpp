#include "bindings/stock/envelope.h"

#include <numeric>

#include "cpu/conv/stock.h"

namespace tpe {
namespace {

constexpr Index kMostStride[] = {512, 32, 4};  // For each rank.
constexpr double kMostElements = 0x1p31;
constexpr Index kChannelBlock = 16;  // oneDNN's widest vector of channels.
// Beyond this many terms, the error of one float32 sum nears 1e-4 of their summed magnitudes.
constexpr double kMostTerms = 1 << 17;

double elements(const Indices& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), 1.0, std::multiplies());
}

// Whether a stride steps over some inputs, as a strided pointwise layer's does.
bool skips(const Pass& pass) {
  const Indices& stride = pass.arguments.stride;
  return !std::equal(stride.begin(), stride.end(), pass.layouts.w.sizes.begin() + 2,
                     std::less_equal());
}

}  // namespace

// It reads as a plain layer, from y to x. A transposed layer's passes are the same three kernels.
bool is_in_envelope(const Pass& pass, const StockLayer& layer) {
  const auto& [stride, padding, dilation, transposed, output_padding, groups] = layer.geometry;
  const ConvLayouts& layouts = pass.layouts;
  const Indices &w = layouts.w.sizes, y = layer.padded(layouts.y.sizes);
  const Index rank = std::ssize(stride), x_channels = w[0] / groups, y_channels = w[1];
  if (cpu::stock_emulates(pass.number)) return false;
  if (std::max({elements(layouts.x.sizes), elements(w), elements(y)}) >= kMostElements)
    return false;

  const bool takes_short_maps =
      !transposed && pass.target == pass.arguments.output() && size_of(pass.number) > 2;
  bool is_strided = false;
  for (Index a = 0; a < rank; ++a) {
    const Index reach = (w[a + 2] - 1) * dilation[a] + 1;
    // The map holds a whole step, and a whole window unless the pass takes short maps.
    if (greater(takes_short_maps ? 1 : reach, stride[a]) > y[a + 2]) return false;
    if (2 * padding[a] > reach) return false;  // A window's middle is never padding.
    if (stride[a] > kMostStride[rank - 1]) return false;
    if (output_padding[a] >= stride[a]) return false;
    // A strided axis is not dilated, and has a second window.
    if (stride[a] > 1 && (dilation[a] > 1 || layouts.x.sizes[a + 2] == 1)) return false;
    is_strided |= stride[a] > 1;
  }
  // Only a residual network's shortcut may step over inputs: 1 x 1, with whole blocks of channels.
  const bool is_shortcut = !transposed && groups == 1 && stride == Indices{2, 2} &&
                           w[2] * w[3] == 1 && (x_channels | y_channels) % kChannelBlock == 0;
  if (skips(pass) && !is_shortcut) return false;
  // A stride over a single channel is safe in a depthwise layer, and between contiguous tensors.
  const bool is_depthwise = groups > 1 && x_channels == 1 && y_channels == 1;
  return !is_strided || y_channels > 1 || is_depthwise ||
         !(is_channels_last(layouts.x) || is_channels_last(layouts.w) ||
           is_channels_last(layouts.y));
}

bool is_known_wrong(const Pass& pass) {
  const auto& [x, w, y] = pass.layouts;
  const Indices &stride = pass.arguments.stride, &dilation = pass.arguments.dilation;
  const Index groups = pass.arguments.groups;
  const bool is_half = size_of(pass.number) == 2;
  // In a half type it misplaces the taps of a single window with a long stride.
  if (is_half && x.sizes.back() == 1 && stride.back() > 4) return true;
  if (pass.target == pass.arguments.output()) return false;
  // It writes out of bounds where a stride steps over a few channels.
  if (skips(pass) && w.sizes[1] < kChannelBlock && groups == 1) return true;
  if (pass.target != Target::kW) return false;
  // In a half type, a dilated layer needs one group of whole pairs of blocks.
  if (is_half && dilation != Indices(dilation.size(), 1))
    return groups > 1 || (w.sizes[0] | w.sizes[1]) % (2 * kChannelBlock) != 0;
  // It keeps one sum for each tap of a depthwise layer.
  return pass.number == Number::kFloat32 && groups > 1 && w.sizes[1] == 1 &&
         elements(x.sizes) / x.sizes[1] > kMostTerms;
}

}  // namespace tpe
