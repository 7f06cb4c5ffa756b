#include "bindings/stock/envelope.h"

#include <numeric>

#include "cpu/conv/stock.h"

namespace tpe {
namespace {

constexpr Index kMostStride[] = {512, 32, 8};  // For each rank.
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

  bool is_strided = false;
  for (Index a = 0; a < rank; ++a) {
    const Index reach = (w[a + 2] - 1) * dilation[a] + 1;
    // The map holds a whole window and a whole step, and a window's middle is never padding.
    if (greater(reach, stride[a]) > y[a + 2] || 2 * padding[a] > reach) return false;
    if (stride[a] > kMostStride[rank - 1]) return false;
    if (output_padding[a] >= stride[a]) return false;
    is_strided |= stride[a] > 1;
  }
  if (skips(pass) && (x_channels % kChannelBlock != 0 || y_channels % kChannelBlock != 0))
    return false;
  // A stride over a single channel is safe in a depthwise layer, and between contiguous tensors.
  const bool is_depthwise = groups > 1 && x_channels == 1 && y_channels == 1;
  return !is_strided || y_channels > 1 || is_depthwise ||
         !(is_channels_last(layouts.x) || is_channels_last(layouts.w) ||
           is_channels_last(layouts.y));
}

bool is_known_wrong(const Pass& pass) {
  const auto& [x, w, y] = pass.layouts;
  const Indices& dilation = pass.arguments.dilation;
  const Index groups = pass.arguments.groups;
  if (pass.target == pass.arguments.output()) return false;
  // It writes out of bounds where such a stride meets a few channels.
  if (skips(pass) && w.sizes[1] < kChannelBlock && groups == 1) return true;
  if (pass.target != Target::kW || groups == 1) return false;
  // On several threads it mixes up the groups of a dilated layer.
  if (size_of(pass.number) == 2) return dilation != Indices(dilation.size(), 1);
  // It keeps one sum for each tap of a depthwise layer.
  return pass.number == Number::kFloat32 && w.sizes[1] == 1 &&
         elements(x.sizes) / x.sizes[1] > kMostTerms;
}

}  // namespace tpe
