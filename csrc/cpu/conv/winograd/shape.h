// A convolution as one Toom-Cook scheme sees it: stride-1 correlations between phases, whose taps
// come in groups that the scheme can take.
#pragma once

#include <optional>

#include "cpu/conv/stage.h"

namespace tpe::cpu::winograd {

// "Source" is the tensor that is read with a halo: x towards y, and otherwise y. "Result" is the
// other one, which a weight gradient reads too.
//
// An axis that is not transformed is F(1, 1), with a group for each of a phase's taps.
struct Axis {
  Index outputs = 1, taps = 1, points = 1;
  Index phases, shifts, groups;  // A phase has up to `shifts` taps.
  Index spacing;                 // The dilation. That many tiles interleave.
  Index origin, extent;          // Of the result's positions.
  Index first_source;            // From a result's position to that of its first tap.

  Index halo() const { return (groups - 1) * spacing; }  // In tiles.
};

class Shape {
 public:
  // Empty unless the scheme suits that many axes. It takes the innermost ones that it suits.
  static std::optional<Shape> of(const ConvPlan& plan, int scheme, int axes);

  // One tile for the whole result, counted in Winograd tiles and with the groups' halo.
  Tiling tiling() const;
  // For a box of Winograd tiles: its results, and the sources that they read.
  Box result_box(Box tiles) const;
  Box source_box(Box tiles) const;
  Extents with_halo(Extents tiles) const;
  // Where each of these tiles starts in a staged box with the given pitches.
  void list_corners(const Extents& tiles, const Extents& pitch, Indices& corners) const;
  // The steps between a tile's elements in such a box, for `WinogradTiles`.
  Index inner_step(const Extents& pitch) const { return pitch[inner] * axes[inner].spacing; }
  Index outer_step(const Extents& pitch) const { return pitch[outer] * axes[outer].spacing; }

  // A filter is the taps of one phase and one group on every axis, numbered phase first.
  Index filters() const { return phases * groups; }
  // Where each tap of the weight, in row-major order, lies among the filters' taps.
  Indices tap_slots() const;
  // For each filter, a bit for each point at which it is not zero for lack of taps.
  std::vector<uint64_t> live_points() const;
  double live_point_count() const;  // The number of those bits.
  // For each group, the offset of its tile in a grid of tiles with these pitches.
  Indices group_offsets(const Extents& pitch) const;

  int rank, scheme, nested;
  int inner = 0, outer = 0;  // The transformed axes. Without nesting the second is the batch.
  bool to_y;
  Axis axes[kMaxConvAxes];
  Index points = 1, phases = 1, groups = 1, filter_taps = 1;
  Index source_channels, result_channels;  // Of one of the layer's groups.
  Index source_phases, result_phases;
  TensorView source, result;

 private:
  // The weight's tap for a phase and a shift counted from the first source, or -1.
  Index tap_at(int a, Index phase, Index shift) const;
  uint64_t live_on_axis(int a, Index phase, Index group) const;

  Extents kernel_;
};

}  // namespace tpe::cpu::winograd
