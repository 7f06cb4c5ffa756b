#include "cpu/conv/bias.h"

#include "cpu/conv/machine.h"
#include "cpu/conv/stage.h"

namespace tpe::cpu {
namespace {

constexpr Index kChannels = 16, kPositions = 512;

// Multiplies each tile of the output's gradient by a row of ones.
template <class T>
void sum_channels(const ConvPlan& plan, const ConvData& data, Index first, Index count) {
  const TensorView view = plan.transposed ? y_view(plan) : x_view(plan);
  Extents extent{}, unit{};
  for (int a = 0; a < plan.rank; ++a) extent[a] = view.axes[a].size, unit[a] = 1;
  Tiling tiling(plan.rank, extent, {}, unit);
  tiling.fit(kPositions);
  const Scratch<T> tile(tile_layout(true, plan.rank, tiling.size(), count).size);
  const std::vector<T> ones(static_cast<size_t>(volume(plan.rank, tiling.size())), 1);
  T sums[kChannels] = {};
  for (Index index = 0, tiles = tiling.count(); index < tiles; ++index) {
    const Box box = tiling.box(index);
    const TileLayout layout = tile_layout(true, plan.rank, box.size, count);
    TileMap region(view, layout);
    region.move_to(box);
    region.read(plan.transposed ? data.y : data.x, first, count, tile.get());
    const KRange range{0, 0, static_cast<Index>(volume(plan.rank, box.size))};
    math_kernels<T>().dots(
        {1, count, ones.data(), nullptr, 0, tile.get(), layout.plane, &range, 1, sums, 0});
  }
  write_bias(plan, data.bias, first, count, sums);
}

}  // namespace

void sum_bias(const ConvPlan& plan, const ConvData& data) {
  const auto sum = plan.number == Number::kFloat64 ? sum_channels<double> : sum_channels<float>;
  const Index channels = plan.biased_channels();
  const Index threads =
      threads_for(machine::bias::kElementCycles * channels *
                  plan.total(plan.transposed ? &ConvAxis::out_size : &ConvAxis::in_size));
  parallel(ceil_div(channels, kChannels), threads, [&](Index begin, Index end) {
    for (Index first = begin * kChannels; first < end * kChannels; first += kChannels) {
      sum(plan, data, first, lesser(kChannels, channels - first));
    }
  });
}

}  // namespace tpe::cpu
