#include "cpu/pad/pad.h"

#include "cpu/pad/tiles.h"

namespace tpe::cpu {
namespace {

// A tile's edges are written while it is still in the cache.
constexpr Index kTileBytes = 64 << 10;

// A box's loops from the innermost on, without those of one step; there are at least two.
struct Nest {
  void add(const Loop& loop) {
    if (loop.count > 1) loops[count++] = loop;
  }

  // Calls leaf(to, from, inner, outer) for each index of the other loops.
  template <class Leaf>
  void run(char* to, const char* from, const Leaf& leaf) {
    while (count < 2) loops[count++] = {1, 0, 0};
    if (loops[0].count < 4 && loops[1].count > loops[0].count) std::swap(loops[0], loops[1]);
    run(count - 1, to, from, leaf);
  }

  template <class Leaf>
  void run(int level, char* to, const char* from, const Leaf& leaf) const {
    if (level == 1) return leaf(to, from, loops[0], loops[1]);
    for (Index i = 0; i < loops[level].count; ++i) {
      run(level - 1, to + i * loops[level].to, from + i * loops[level].from, leaf);
    }
  }

  Loop loops[kMaxPadAxes];
  int count = 0;
};

// Describes the last axis for `copy_rows`, if it can take it.
bool describe_row(const PadPlan& plan, Index element_size, const Fill& fill, Edge* edges,
                  EdgedRow& row) {
  const PadAxis& axis = plan.axes[plan.rank - 1];
  const Index begin = std::clamp<Index>(axis.before, 0, axis.padded_size);
  const Index end = std::clamp(axis.before + axis.window, begin, axis.padded_size);
  const Index count = axis.padded_size - (end - begin), bytes = (end - begin) * element_size;
  if (axis.plain_stride != 1 || element_size > 8 || bytes < 16 || count == 0 || count > kMaxEdges ||
      !holds_whole(plan, plan.rank - 1, &PadAxis::padded_size, element_size, kTileBytes)) {
    return false;
  }
  const auto edge_at = [&](Index o) {
    return Edge{o * element_size, axis.run(o).first * element_size};
  };
  for (Index e = 0; e < count; ++e) edges[e] = edge_at(e < begin ? e : end + e - begin);
  row = {edge_at(begin), bytes, element_size,
         edges,          count, axis.mode == Mode::kConstant ? fill.bytes : nullptr};
  return true;
}

class TilePadder {
 public:
  TilePadder(const PadPlan& plan, Index element_size, const Fill& fill, const void* plain,
             void* padded)
      : plan_(plan),
        element_size_(element_size),
        fill_(reinterpret_cast<const char*>(fill.bytes)),
        plain_(static_cast<const char*>(plain)),
        padded_(static_cast<char*>(padded)),
        whole_rows_(describe_row(plan, element_size, fill, edges_, row_)) {}

  void operator()(const PadTile& tile) { split(tile, 0, padded_, plain_, false); }

 private:
  // Cuts `axis` and those inside it into runs. Inside a constant run there is nothing to cut.
  void split(const PadTile& tile, int a, char* to, const char* from, bool constant) {
    if (a == plan_.rank) return move_box(to, from, constant, element_size_, loops_, plan_.rank);
    if (a == plan_.rank - 1 && whole_rows_ && !constant) return copy_rows(to, from);
    const PadAxis& axis = plan_.axes[a];
    const Index to_step = axis.padded_stride * element_size_;
    const Index from_step = axis.plain_stride * element_size_;
    const auto write = [&](Index begin, Index end) {
      for (Index o = begin, count; o < end; o += count) {
        const Progression run = constant ? Progression{-1, 0, end - o} : axis.run(o);
        count = lesser(run.count, end - o);
        loops_[a] = {count, to_step, run.step * from_step};
        split(tile, a + 1, to + o * to_step, run.first < 0 ? fill_ : from + run.first * from_step,
              run.first < 0);
      }
    };
    // The interior goes first: it streams, and leaves in the cache what the edges read.
    const Index interior =
        constant ? tile.begin[a] : std::clamp(axis.before, tile.begin[a], tile.end[a]);
    write(interior, tile.end[a]);
    write(tile.begin[a], interior);
  }

  void copy_rows(char* to, const char* from) const {
    Nest nest;
    for (int a = plan_.rank - 2; a >= 0; --a) nest.add(loops_[a]);
    nest.run(to, from, [&, copy = kernels().copy_rows](char* to, const char* from, Loop i, Loop o) {
      copy(to, from, row_, i, o);
    });
  }

  const PadPlan& plan_;
  const Index element_size_;
  const char *fill_, *plain_;
  char* padded_;
  Loop loops_[kMaxPadAxes];
  Edge edges_[kMaxEdges];
  EdgedRow row_;
  const bool whole_rows_;
};

}  // namespace

void move_box(char* to, const char* from, bool fill, Index element_size, const Loop* loops,
              int rank) {
  Nest nest;
  Index bytes = element_size;
  for (int a = rank - 1; a >= 0; --a) {
    const Loop loop{loops[a].count, loops[a].to, fill ? 0 : loops[a].from};
    if (nest.count == 0 && loop.to == bytes && (fill || loop.from == bytes)) {
      bytes *= loop.count;
    } else {
      nest.add(loop);
    }
  }
  CopyPieces* const move = fill ? kernels().fill_pieces : kernels().copy_pieces;
  nest.run(to, from,
           [&](char* to, const char* from, Loop i, Loop o) { move(to, from, bytes, i, o); });
}

void pad(const PadPlan& plan, Index element_size, const Fill& fill, const void* plain,
         void* padded) {
  for_each_tile(plan, &PadAxis::padded_size, element_size, kTileBytes,
                [&] { return TilePadder(plan, element_size, fill, plain, padded); });
}

}  // namespace tpe::cpu
