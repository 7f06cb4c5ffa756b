#include "cpu/conv/fusion.h"

#include "cpu/conv/stage.h"

namespace tpe::cpu {

void finish_target(const ConvPlan& plan, const ConvData& data) {
  if (!data.epilogue) return;
  constexpr double kTileElements = 8192;
  const bool to_y = plan.target == Target::kY;
  const TensorView view = to_y ? y_view(plan) : x_view(plan);
  const Index channels = plan.groups * (to_y ? plan.y_channels : plan.x_channels);
  Extents extent{}, unit{};
  for (int a = 0; a < plan.rank; ++a) extent[a] = view.axes[a].size, unit[a] = 1;
  Tiling tiling(plan.rank, extent, {}, unit);
  tiling.fit(kTileElements / (view.channel_stride == 1 ? channels : 1));
  const TileLayout layout = tile_layout(true, plan.rank, tiling.size(), 1);
  parallel(tiling.count(), threads_for(volume(plan.rank, extent) * channels),
           [&](Index begin, Index end) {
             TileMap map(view, layout);
             for (Index tile = begin; tile < end; ++tile) {
               map.move_to(tiling.box(tile));
               map.finish(to_y ? data.y : data.x, 0, channels, data.epilogue);
             }
           });
}

}  // namespace tpe::cpu
