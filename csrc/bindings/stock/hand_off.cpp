#include "bindings/stock/hand_off.h"

namespace tpe {

constexpr Index kMostLavishReach = 1 << 16;

Indices StockLayer::padded(Indices sizes) const {
  for (size_t i = 0; i < widths.size(); ++i) sizes[sizes.size() - 1 - i / 2] += widths[i];
  return sizes;
}

std::optional<StockLayer> as_stock_layer(const ConvLayouts& layouts, const ConvArguments& arguments,
                                         bool is_lavish) {
  const Index rank = layouts.w.rank() - 2;
  if (rank > 3 || !stock::is_reachable()) return std::nullopt;
  const Indices zeros(rank, 0);
  StockLayer layer{
      {},
      {},
      {arguments.stride, zeros, arguments.dilation, arguments.transposed, zeros, arguments.groups}};
  for (Index a = rank - 1; a >= 0; --a) {
    const Index size = layouts[arguments.input()].sizes[a + 2];
    const Index outputs = layouts[arguments.output()].sizes[a + 2];
    const Index kernel = layouts.w.sizes[a + 2], stride = arguments.stride[a];
    const Index before = arguments.offset[a], reach = (kernel - 1) * arguments.dilation[a] + 1;
    const Index mode = arguments.modes[a];
    if (before < 0) return std::nullopt;
    if (std::max({size, outputs, stride, arguments.dilation[a], before, reach}) >
        stock::kMaxExtent) {
      return std::nullopt;
    }
    // A padded copy that dwarfs its input would cost more than stock can gain.
    const Index widest = size + (is_lavish ? lesser(reach, kMostLavishReach) + kernel : kernel);
    if (arguments.transposed) {
      const ConvAxis axis = conv_axis(layouts, arguments, a);
      const Index first = greater(-axis.begin, 0), last = greater(axis.end - size, 0);
      if (greater(first, last) > widest) return std::nullopt;
      // What the layer cuts from the two ends of the padded input's full result. Stock cuts as much
      // from both, and gives back less than a step at the end.
      const Index front = before + first * stride;
      const Index back = (first + size + last - 1) * stride + reach - front - outputs;
      const Index padding = lesser(front, back + greater(stride, arguments.dilation[a]) - 1);
      if (padding < 0 || front > stock::kMaxExtent) return std::nullopt;
      if (!is_lavish && (mode != 0 || padding != front || back > padding)) return std::nullopt;
      layer.geometry.padding[a] = padding;
      layer.geometry.output_padding[a] = greater(padding - back, 0);
      layer.crop.insert(layer.crop.end(), {front - padding, greater(back - padding, 0)});
      layer.widths.insert(layer.widths.end(), {first, last});
      layer.modes.push_back(mode);
      continue;
    }
    const auto fits = [&](Index after) {
      return floor_div(before + size + after - reach, stride) + 1 == outputs;
    };
    const Index after = greater((outputs - 1) * stride + reach - size - before, 0);
    const bool stock_pads = mode == 0 && fits(before);
    if (!stock_pads && (!fits(after) || greater(before, after) > widest)) return std::nullopt;
    layer.geometry.padding[a] = stock_pads ? before : 0;
    layer.widths.insert(layer.widths.end(), {stock_pads ? 0 : before, stock_pads ? 0 : after});
    layer.modes.push_back(mode);
  }
  if (layer.widths == Indices(2 * rank, 0)) layer.widths.clear();
  if (layer.crop == Indices(2 * rank, 0)) layer.crop.clear();
  return layer;
}

}  // namespace tpe
