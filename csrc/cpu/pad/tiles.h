// Both pad kernels cut their output into tiles that fit the cache, and each tile into boxes that
// are plain strided loops. Eight-by-eight maps then cost a few loops for each tile, not a call for
// each row.
#pragma once

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "plan/pad.h"

namespace tpe::cpu {

struct PadTile {
  Index begin[kMaxPadAxes], end[kMaxPadAxes];
};

// Calls visit(tile) on consecutive tiles of about `tile_bytes`. Each thread gets its own visitor,
// from `make_visitor`.
template <class MakeVisitor>
void for_each_tile(const PadPlan& plan, Index PadAxis::* size, Index element_size, Index tile_bytes,
                   const MakeVisitor& make_visitor) {
  // Axes inside `cut` are whole, those outside it have one index.
  int cut = plan.rank - 1;
  Index bytes = element_size;
  while (cut > 0 && bytes * (plan.axes[cut].*size) <= tile_bytes) bytes *= plan.axes[cut--].*size;
  const Index length = plan.axes[cut].*size;
  const Index step = ceil_div(length, ceil_div(length, greater(tile_bytes / bytes, 1)));
  Index tiles = ceil_div(length, step);
  for (int a = 0; a < cut; ++a) tiles *= plan.axes[a].*size;

  constexpr double kBytesPerCycle = 4;
  const Index threads = threads_for(static_cast<double>(tiles) * step * bytes / kBytesPerCycle);
  const auto walk = [&](auto& visit, Index first, Index last) {
    PadTile tile;
    for (Index a = plan.rank - 1, rest = first; a >= 0; --a) {
      const Index width = a > cut ? plan.axes[a].*size : a == cut ? step : 1;
      const Index count = ceil_div(plan.axes[a].*size, width);
      tile.begin[a] = rest % count * width;
      tile.end[a] = lesser(tile.begin[a] + width, plan.axes[a].*size);
      rest /= count;
    }
    for (Index i = first; i < last; ++i) {
      visit(tile);
      for (int a = cut; a >= 0; --a) {
        tile.begin[a] = tile.end[a] < plan.axes[a].*size ? tile.end[a] : 0;
        tile.end[a] = lesser(tile.begin[a] + (a == cut ? step : 1), plan.axes[a].*size);
        if (tile.begin[a] > 0) break;
      }
    }
  };
  parallel_workers(tiles, threads, 1, [&] {
    return
        [&, visit = make_visitor()](Index first, Index last) mutable { walk(visit, first, last); };
  });
}

// Whether tiles of this size hold whole rows of axis `a`.
inline bool holds_whole(const PadPlan& plan, int a, Index PadAxis::* size, Index element_size,
                        Index tile_bytes) {
  for (; a < plan.rank; ++a) element_size *= plan.axes[a].*size;
  return element_size <= tile_bytes;
}

// A row with more edge elements than this has them written as boxes of their own.
constexpr Index kMaxEdges = 48;

// Copies the box that `loops` describe, outermost first and in bytes, or fills it from a Fill.
void move_box(char* to, const char* from, bool fill, Index element_size, const Loop* loops,
              int rank);

}  // namespace tpe::cpu
