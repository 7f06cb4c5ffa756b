#include "bindings/stock/hand_off.h"

namespace tpe {

Indices StockLayer::padded(Indices sizes) const {
  for (size_t i = 0; i < widths.size(); ++i) sizes[sizes.size() - 1 - i / 2] += widths[i];
  return sizes;
}

std::optional<StockLayer> as_stock_layer(const ConvLayouts& layouts,
                                         const ConvArguments& arguments) {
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
    if (arguments.transposed) {
      const Index extra = outputs - ((size - 1) * stride + reach - 2 * before);
      if (mode != 0 || extra < 0 || extra >= greater(stride, arguments.dilation[a]))
        return std::nullopt;
      layer.geometry.padding[a] = before, layer.geometry.output_padding[a] = extra;
      continue;
    }
    const auto fits = [&](Index after) {
      return floor_div(before + size + after - reach, stride) + 1 == outputs;
    };
    const Index after = greater((outputs - 1) * stride + reach - size - before, 0);
    const bool stock_pads = mode == 0 && fits(before);
    // A padded copy that dwarfs its input would cost more than stock can gain.
    if (!stock_pads && (!fits(after) || greater(before, after) > size + kernel))
      return std::nullopt;
    layer.geometry.padding[a] = stock_pads ? before : 0;
    layer.widths.insert(layer.widths.end(), {stock_pads ? 0 : before, stock_pads ? 0 : after});
    layer.modes.push_back(mode);
  }
  if (layer.widths == Indices(2 * rank, 0)) layer.widths.clear();
  return layer;
}

}  // namespace tpe
