#include "cpu/conv/winograd/blocking.h"

#include "cpu/conv/cost.h"
#include "cpu/conv/splits.h"
#include "cpu/conv/winograd/tiles.h"

namespace tpe::cpu::winograd {
namespace {

using namespace machine::winograd;

// For one vector of channels of one tile, between the points and `side` elements on each axis.
double transform_cycles(const Shape& shape, Index side) {
  const double points = kSchemes[shape.scheme].points();
  const double line = kLineCycles + kTermCycles * points * side + kMoveCycles * (points + side);
  return line * (shape.nested > 1 ? points + side : 1);
}

// Staging one box of the source or the result, and transforming it.
double box_cycles(const Shape& shape, bool of_source, const Extents& tiles, Index channels) {
  const TensorView& view = of_source ? shape.source : shape.result;
  const Box box = of_source ? shape.source_box({{}, tiles}) : shape.result_box({{}, tiles});
  const Scheme& scheme = kSchemes[shape.scheme];
  const double vectors = static_cast<double>(ceil_div(channels, lanes_of(view.number))) *
                         (of_source ? shape.source_phases : shape.result_phases) *
                         volume(shape.rank, of_source ? shape.with_halo(tiles) : tiles);
  return staging_cycles(view, false, box.size, channels) +
         vectors * transform_cycles(shape, of_source ? scheme.points() : scheme.outputs);
}

// The bytes of TransformedTiles.
double tiles_bytes(const Shape& shape, bool of_source, const Extents& tiles, Index channels) {
  const TensorView& view = of_source ? shape.source : shape.result;
  const Box box = of_source ? shape.source_box({{}, tiles}) : shape.result_box({{}, tiles});
  const Index phases = of_source ? shape.source_phases : 1, row = round_up(channels, kRowUnit);
  const Index staged = lesser(row, TransformedTiles<float>::staged_channels(view));
  return sum_size(view.number) * (volume(shape.rank, box.size) * phases * staged +
                                  volume(shape.rank, of_source ? shape.with_halo(tiles) : tiles) *
                                      shape.points * odd_lines(phases * row));
}

// Moving and transforming the weights of one block.
double block_cycles(const ConvPlan& plan, const Blocking& blocking) {
  const Shape& shape = blocking.shape;
  const Index lanes = lesser(lanes_of(plan.number), kWeightVectorBytes / sum_size(plan.number));
  const double vectors = blocking.source_block * blocking.result_block / lanes;
  return vectors * (plan.total(&ConvAxis::kernel) * kTapCycles +
                    shape.filters() * transform_cycles(shape, kSchemes[shape.scheme].taps));
}

// Shrinks the boxes to about `tiles` tiles, and further if they would take more than `bytes`.
void fit(Blocking& blocking, double tiles, double tile_bytes, double bytes) {
  const int rank = blocking.shape.rank;
  Tiling& tiling = blocking.tiling = blocking.shape.tiling();
  for (double held; (held = volume(rank, tiling.size())) > kBoxSlack * tiles;) {
    const Extents before = tiling.size();
    tiling.fit(volume(rank, tiling.size_with_halo()) * std::min(tiles / held, 0.9));
    if (tiling.size() == before) break;
  }
  tiling.fit(bytes / tile_bytes);
}

void count_blocks(Blocking& blocking) {
  blocking.source_blocks = ceil_div(blocking.shape.source_channels, blocking.source_block);
  blocking.result_blocks = ceil_div(blocking.shape.result_channels, blocking.result_block);
}

}  // namespace

std::optional<Blocking> forward_blocking(const ConvPlan& plan, const Shape& shape,
                                         Weights weights) {
  Blocking blocking{shape};
  blocking.weights = weights;
  const double size = sum_size(plan.number);
  const Index sources = shape.source_channels, results = shape.result_channels;
  const Index widest = round_up(kernels().registers / 8 * lanes_of(plan.number), kRowUnit);
  const Index columns = (shape.nested > 1 ? kNestedColumns : kColumns) / shape.result_phases;
  const Index least = round_up(2 * lanes_of(plan.number), kRowUnit);
  blocking.result_block = round_up(block_size(results, greater(columns, least), least), kRowUnit);
  blocking.panel = lesser(blocking.result_block, widest);
  while (blocking.result_block % blocking.panel != 0) blocking.panel -= kRowUnit;
  const Index ranges = shape.source_phases * shape.groups;
  const Index depth =
      weights == Weights::kOnTheFly
          ? kOnTheFlyBytes / size / (shape.points * shape.filters() * blocking.result_block)
          : kDepth / ranges;
  blocking.source_block = block_size(sources, greater(depth, kLeastDepth), kRowUnit);
  count_blocks(blocking);

  const double blocks = static_cast<double>(blocking.source_blocks) * blocking.result_blocks;
  const double weight_bytes = size * blocks * blocking.block_size();
  const double product_bytes = size * shape.points * shape.result_phases * blocking.result_block;
  const double tile_bytes = size * shape.points * shape.source_phases * sources + product_bytes;
  const bool streams = blocking.streams = weight_bytes > kNearWeightBytes;
  const double wanted = weights == Weights::kOnTheFly ? kOnTheFlyTiles
                        : streams                     ? kStreamingTiles
                                                      : kLeastTiles;
  fit(blocking, std::max(wanted, kBoxBytes / tile_bytes), tile_bytes, kMostBoxBytes);

  const Extents& box = blocking.tiling.size();
  const auto box_bytes = [&] {
    return tiles_bytes(shape, true, box, sources) + volume(shape.rank, box) * product_bytes +
           size * volume(shape.rank, shape.result_box({{}, box}).size) * shape.result_phases *
               blocking.result_block;
  };
  // The staged results come on top of the tiles, and with many phases are nearly as large.
  for (double bytes; (bytes = box_bytes()) > kBoxSlack * kMostBoxBytes;) {
    const Extents before = box;
    blocking.tiling.fit(volume(shape.rank, blocking.tiling.size_with_halo()) * kMostBoxBytes /
                        bytes);
    if (box == before) break;
  }
  const double tiles = volume(shape.rank, box), boxes = blocking.tiling.count();
  blocking.thread_bytes = box_bytes();
  if (weights == Weights::kOnTheFly) blocking.thread_bytes += size * blocking.block_size();
  if (weights == Weights::kShared) blocking.shared_bytes = weight_bytes * plan.groups;
  if (blocking.thread_bytes > machine::kMaxTileBytes || blocking.shared_bytes > kMostSharedBytes)
    return {};

  // The last boxes are short, so the estimate is of an average box.
  const double filled = volume(shape.rank, shape.tiling().size()) / (tiles * boxes);
  const double products = shape.points * shape.result_phases * blocking.source_blocks;
  const double live_ranges = shape.live_point_count() / (shape.points * shape.result_phases);
  const double multiplying = products * gemm_cycles(plan.number, tiles, results,
                                                    live_ranges * sources / blocking.source_blocks,
                                                    live_ranges, machine::gemm::kIndirectRows);
  double cycles = boxes * filled *
                  (multiplying + box_cycles(shape, true, box, sources) +
                   box_cycles(shape, false, box, results));
  cycles += boxes * (kBoxCycles + blocks * shape.points * kProductCycles);
  // Transformed tiles that outgrow a core's own caches are written and read from further away.
  const double source_bytes = tiles_bytes(shape, true, box, sources);
  const auto far_share = [](double bytes) {
    return std::clamp(bytes / kNearBytes - 0.5, 0.0, 1.0);
  };
  cycles += boxes * filled *
            (far_share(source_bytes) * source_bytes *
                 (kFarWriteCycles + kFarReadCycles * blocking.result_blocks) +
             far_share(tiles * product_bytes) * tiles * product_bytes * blocks * kFarWriteCycles);
  const double packing = blocks * block_cycles(plan, blocking);
  const double far = weight_bytes * plan.groups > kMostSharedBytes ? kMemoryWait : kStreamWait;
  if (weights == Weights::kOnTheFly) {
    const double raw = size_of(plan.number) * sources * results * plan.total(&ConvAxis::kernel);
    cycles += boxes * (packing + raw * machine::kFarByteCycles * kStreamWait);
  } else if (streams) {
    cycles += weight_bytes * machine::kFarByteCycles * (boxes * far + kColdWait);
  }
  if (weights == Weights::kShared) cycles += packing + kSetupCycles;
  blocking.cycles = kSetupCycles + kScale * plan.groups * cycles;
  // Threads that have to split a box each transform all the weights.
  if (weights == Weights::kOnTheFly)
    blocking.cycles +=
        with_few_tasks(packing, boxes * plan.groups * blocking.result_blocks) - packing;
  return blocking;
}

std::optional<Blocking> gradient_blocking(const ConvPlan& plan, const Shape& shape) {
  Blocking blocking{shape};
  const double size = sum_size(plan.number);
  // Square blocks transform the fewest tiles for their multiplies.
  const double room = kGradientBlockBytes / size / (shape.points * shape.filters());
  const Index side = std::min<double>(std::sqrt(room * shape.source_phases), kGradientChannels);
  blocking.result_block = round_up(block_size(shape.result_channels, side, kRowUnit), kRowUnit);
  const Index rows = std::min<double>(room / blocking.result_block, kGradientChannels);
  blocking.source_block = block_size(shape.source_channels, rows, kRowUnit);
  blocking.panel = blocking.result_block;
  count_blocks(blocking);
  const double tile_bytes =
      size * shape.points * (shape.source_phases * blocking.source_block + blocking.result_block);
  fit(blocking, kGradientTiles, tile_bytes, kMostBoxBytes);

  const double blocks =
      static_cast<double>(plan.groups) * blocking.source_blocks * blocking.result_blocks;
  const double all_tiles = volume(shape.rank, shape.tiling().size());
  const double tap_bytes = size * blocks * blocking.block_size() / shape.points * shape.filter_taps;
  const double narrowest =
      1.0 * plan.groups * ceil_div(plan.x_channels, kRowUnit) * ceil_div(plan.y_channels, kRowUnit);
  blocking.splits =
      count_splits(blocks, narrowest, all_tiles / kSplitTiles, tap_bytes, blocking.tiling);
  if (blocking.splits > 1) blocking.shared_bytes = blocking.splits * tap_bytes;

  const Extents& box = blocking.tiling.size();
  const double tiles = volume(shape.rank, box);
  blocking.thread_bytes = size * blocking.block_size() + tap_bytes / blocks +
                          tiles_bytes(shape, true, box, blocking.source_block) +
                          tiles_bytes(shape, false, box, blocking.result_block);
  if (blocking.thread_bytes > machine::kMaxTileBytes) return {};

  const double multiplying =
      shape.live_point_count() *
      (kProductCycles + gemm_cycles(plan.number, blocking.source_block, blocking.result_block,
                                    tiles, 1, machine::gemm::kAdjacentRows));
  const double each_box = multiplying + kBoxCycles +
                          box_cycles(shape, true, box, blocking.source_block) +
                          box_cycles(shape, false, box, blocking.result_block) +
                          size * blocking.block_size() * machine::kFarByteCycles * kStreamWait +
                          (blocking.thread_bytes - size * blocking.block_size()) * kFarWriteCycles;
  blocking.cycles = with_few_tasks(
      kSetupCycles +
          blocks * (all_tiles / tiles * each_box + blocking.splits * block_cycles(plan, blocking)),
      blocks * blocking.splits);
  return blocking;
}

void narrow_blocks(Blocking& blocking, Index wanted) {
  while (blocking.source_blocks * blocking.result_blocks < wanted &&
         halve_wider(blocking.result_block, blocking.source_block, kRowUnit)) {
    blocking.panel = blocking.result_block;
    count_blocks(blocking);
  }
}

}  // namespace tpe::cpu::winograd
