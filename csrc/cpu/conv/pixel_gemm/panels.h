// The weight as `pixel_gemm` multiplies by it: [group][panel][slice][tap][source channel][column].
// A panel has the columns of one register tile, and a slice as many source channels as the cache
// holds. None of it depends on the input.
#pragma once

#include "cpu/conv/machine.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {

struct Panels {
  explicit Panels(const ConvPlan& plan)
      : to_y(plan.target == Target::kY),
        sources(to_y ? plan.x_channels : plan.y_channels),
        results(to_y ? plan.y_channels : plan.x_channels),
        channel_stride(to_y ? plan.x_channel_stride : plan.y_channel_stride),
        taps(plan.total(&ConvAxis::kernel)),
        lanes(lanes_of(plan.number)),
        vectors(ceil_div(results, lanes)),
        count(ceil_div(vectors, kernels().registers / 8)),
        width(ceil_div(vectors, count) * lanes),
        size(taps * sources * width) {
    using namespace machine::pixel_gemm;
    const Index held = kBlockBytes / sum_size(plan.number);
    slice = block_size(sources, held / (taps * width), kRowUnit);
    blocks = ceil_div(count, std::clamp<Index>(held / size, 1, kBlockChannels / width));
  }

  // The vectors are shared evenly among the panels, since a thin tile is slow, and so are the
  // panels among the blocks.
  Index first_column(Index panel) const { return lesser(panel * vectors / count * lanes, results); }
  Index columns(Index panel) const { return first_column(panel + 1) - first_column(panel); }
  Index first_panel(Index block) const { return block * count / blocks; }
  Index depth(Index source) const { return lesser(slice, sources - source); }
  Index slice_size() const { return taps * slice * width; }
  Index step() const { return ceil_div(sources, slice) * slice_size(); }  // Between panels.

  bool to_y;
  Index sources, results, channel_stride, taps, lanes, vectors, count, width, size, slice, blocks;
};

class PanelReader {
 public:
  PanelReader(const ConvPlan& plan, const Panels& panels)
      : panels_(panels),
        group_stride_(plan.x_channels * plan.w_x_stride),
        source_stride_(panels.to_y ? plan.w_x_stride : plan.w_y_stride),
        result_stride_(panels.to_y ? plan.w_y_stride : plan.w_x_stride),
        map_(plan.number, tap_offsets(plan), panels.slice, source_stride_, result_stride_,
             [&](Index row, Index tap) { return (tap * panels.slice + row) * panels.width; }) {}

  // Where a panel starts in the weight.
  Index start(Index group, Index panel) const {
    return group * group_stride_ + panels_.first_column(panel) * result_stride_;
  }
  // Whether the weight holds one panel after the other.
  bool is_in_order() const { return result_stride_ == panels_.taps * panels_.sources; }

  template <class T>
  void read(const void* weight, Index group, Index panel, Index source, T* slice) const {
    const Index columns = panels_.columns(panel);
    // What the spare lanes hold is never stored, but a subnormal there would be slow.
    if (columns % panels_.lanes != 0) std::fill_n(slice, panels_.slice_size(), T{});
    map_.read(weight, start(group, panel) + source * source_stride_, panels_.depth(source), columns,
              slice);
  }

 private:
  const Panels& panels_;
  const Index group_stride_, source_stride_, result_stride_;
  const TapMap map_;
};

}  // namespace tpe::cpu
