#include "cuda/conv/depthwise/tiling.h"

#include <algorithm>
#include <array>

namespace tpe::cuda {
namespace {

// Two runs for each thread outweigh a block's tables, and leave room for several blocks on an SM.
constexpr Index kMaxSums = 2 * kRun * kThreads;
// A longer row would have a table as large as its data.
constexpr Index kMaxWidth = 512;
// Tiles take more planes only while there are this many blocks.
constexpr Index kEnoughTiles = 512;

using Extents = std::array<Index, kGatherAxes>;

// The sizes that follow from a tile's extents. They are doubles until they are known to fit.
struct Sizes {
  BoxShape box[kGatherAxes];
  double line_segments, segments, plane_weights = 1, box_rows, rows, columns;
  double sums_at, weights_at, rows_at, segments_at, offsets_at, bytes;

  Sizes(const Gather& gather, const Extents& tile, bool to_w) {
    box[0] = {1, tile[0], true};
    for (int a : {1, 2}) box[a] = box_shape(gather.axes[a], tile[a], gather.axes[a].taps);
    // Line r of the last axis has the taps r, r + lines, and so on, which must be neighbours in it.
    const GatherAxis& last = gather.axes[kLastAxis];
    const Index lines = last.step == 1 ? lesser(last.scale.value, last.taps) : last.taps;
    const Index in_line = ceil_div(ceil_div(last.taps, lines), kSegmentTaps);
    box[kLastAxis] = {lines, tile[kLastAxis] + kSegmentTaps * in_line, last.step == 1};
    line_segments = in_line;
    segments = line_segments * lines * gather.axes[1].taps * gather.axes[2].taps;
    for (const GatherAxis& axis : gather.axes) plane_weights *= axis.phases.value;
    plane_weights *= segments * kSegmentTaps;
    box_rows = 1.0 * tile[0] * box[1].slots() * box[2].slots();
    rows = 1.0 * tile[0] * tile[1] * gather.axes[1].phases.value * tile[2] *
           gather.axes[2].phases.value;
    columns = tile[kLastAxis] * last.phases.value;

    const double box_columns = box[kLastAxis].slots();
    sums_at = sizeof(float) * box_rows * box_columns;
    // Towards w, the threads' own sums end up where the weights would be.
    weights_at = sums_at + sizeof(float) * rows * columns;
    rows_at =
        weights_at + sizeof(float) * (to_w ? kSegmentTaps * kThreads : tile[0] * plane_weights);
    segments_at = rows_at + sizeof(Row) * rows;
    offsets_at = segments_at + sizeof(Segment) * segments;
    const double others = to_w ? rows + columns : tile[0] + plane_weights;
    bytes = offsets_at + sizeof(int) * (box_rows + box_columns + others);
  }

  bool fit() const { return bytes <= kUsualSharedBytes && rows * columns <= kMaxSums; }
};

// Halves the longest axis until one plane's tile fits, and then takes as many planes as do.
std::optional<Extents> choose_tile(const Gather& gather, Index planes, bool to_w) {
  const Index width = gather.axes[kLastAxis].count;
  Extents tile{1, gather.axes[1].count, gather.axes[2].count,
               round_up(ceil_div(width, ceil_div(width, kMaxWidth)), kRun)};
  while (!Sizes(gather, tile, to_w).fit()) {
    const int outer = tile[1] >= tile[2] ? 1 : 2;
    if (tile[kLastAxis] > greater(2 * tile[outer], kRun)) {
      tile[kLastAxis] = round_up(tile[kLastAxis] / 2, kRun);
    } else if (tile[outer] > 1) {
      tile[outer] = ceil_div(tile[outer], 2);
    } else {
      return {};
    }
  }
  Index tiles = to_w ? gather.groups : 1;
  for (int a = 1; a < kGatherAxes; ++a) tiles *= ceil_div(gather.axes[a].count, tile[a]);
  for (Extents more = tile; tile[0] < planes; tile = more) {
    more[0] = lesser(2 * tile[0], planes);
    const Sizes sizes(gather, more, to_w);
    const bool has_idle_threads = sizes.rows * sizes.columns <= kRun * kThreads;
    const bool fills_gpu = tiles * ceil_div(planes, more[0]) >= kEnoughTiles;
    if (!sizes.fit() || !(has_idle_threads || fills_gpu)) break;
  }
  return tile;
}

}  // namespace

std::optional<DepthwiseTiling> tile_depthwise(const ConvPlan& plan) {
  if (!plan.depthwise() || plan.number == Number::kFloat64) return {};
  const std::optional<Volume> volume = as_volume(plan);
  const std::optional<Gather> found = volume ? as_gather(*volume) : std::nullopt;
  if (!found) return {};
  const Gather& gather = *found;
  const GatherAxis& last = gather.axes[kLastAxis];
  const bool to_w = plan.target == Target::kW;
  const Index planes = gather.axes[0].size * (to_w ? 1 : plan.groups);
  const std::optional<Extents> tile = choose_tile(gather, planes, to_w);
  if (!tile) return {};
  const Sizes sizes(gather, *tile, to_w);
  if (to_w && sizes.segments > kThreads) return {};

  DepthwiseTiling tiling{gather};
  tiling.has_whole_rows = last.phases.value == 1 && last.target_stride == 1 && last.size % 4 == 0 &&
                          gather.target_channel_stride % 4 == 0;
  Index tiles = 1;
  for (int a = 0; a < kGatherAxes; ++a) {
    const GatherAxis& axis = gather.axes[a];
    tiling.box[a] = box_axis(axis, (*tile)[a], sizes.box[a]);
    if (a == 0) tiling.box[a].tiles = ceil_div(planes, (*tile)[0]);
    tiles *= tiling.box[a].tiles.value;
    tiling.x[a] = x_window(volume->axes[a]);
    tiling.taps[a] = axis.taps;
    tiling.has_whole_rows &= a == kLastAxis || axis.size == 1 || axis.target_stride % 4 == 0;
  }
  if (tiles >= kMaxCount32) return {};
  tiling.tiles = tiles;
  tiling.planes = planes;
  tiling.channels = plan.groups;
  tiling.runs = (*tile)[kLastAxis] / kRun;
  tiling.lines = sizes.box[kLastAxis].lines;
  tiling.line_segments = sizes.line_segments;
  tiling.segments = sizes.segments;
  tiling.box_columns = sizes.box[kLastAxis].slots();
  tiling.plane_weights = sizes.plane_weights;
  tiling.columns = sizes.columns;
  tiling.store_columns = sizes.columns / 4;
  tiling.box_rows = sizes.box_rows;
  tiling.rows = sizes.rows;
  tiling.sums_at = sizes.sums_at;
  tiling.weights_at = sizes.weights_at;
  tiling.rows_at = sizes.rows_at;
  tiling.segments_at = sizes.segments_at;
  tiling.offsets_at = sizes.offsets_at;
  tiling.shared_bytes = sizes.bytes;
  return tiling;
}

}  // namespace tpe::cuda
