// Splits a strided convolution into stride-1 ones. Write an output as
//
//   o = q * stride + r - anchor,   with phase r in [0, stride).
//
// Then each tap feeds one phase, from input q - shift. Phases that use the same shifts form a
// family, whose outputs are columns of one matrix product.
#pragma once

#include <optional>

#include "cpu/conv/tiling.h"

namespace tpe::cpu {

struct Phases {
  struct Family {
    Index members, first_shift, shifts;
  };
  struct Shift {
    Extents by;
    Index family;
  };
  // A phase is a member of a family. A tap is a member's weight at one shift.
  struct Member {
    Index of, index;
  };

  enum class Numbering {
    kTight,   // Anchored at the first output, which leaves the fewest positions.
    kShared,  // Anchored at the kernel's first tap, which makes the families as large as can be.
    // The same, and on up to two axes whose phases have one tap or two, all have two: the missing
    // ones, which are at the higher shift, count as zeros.
    kPaired,
  };
  Phases(const ConvPlan& plan, Numbering numbering);

  static bool can_pair(const ConvAxis& axis) {
    return axis.dilation == 1 && axis.kernel > axis.stride && axis.kernel <= 2 * axis.stride;
  }

  // One tile of all the target's positions: those of x for kX, and otherwise q.
  Tiling tiling(const ConvPlan& plan, const Extents& unit) const;
  // A tile of fewer positions than this is mostly halo.
  double least_positions() const;
  // The box that a box of results is computed from, and where in it a shift's first source lies.
  Box source_box(Box box, bool from_y) const;
  Extents displacement(const Shift& shift, bool from_y) const;
  Indices tap_phases() const;
  bool has_missing_taps() const { return tap_slots > static_cast<Index>(taps.size()); }

  int rank;
  Extents anchor{}, low{}, high{};  // The last two bound the shifts.
  std::vector<Family> families;
  std::vector<Shift> shifts;
  std::vector<Member> phases, taps;  // Both in row-major order.
  Index largest_family = 0;
  Index tap_slots = 0;                           // The taps, and the zeros that complete pairs.
  int paired_axes = 0, paired_axis[2] = {0, 0};  // The inner one first.
};

// A call's phases in each numbering, worked out when they are first asked for. They are null where
// the tables or a tile's halo would be of an unreasonable size.
class PhaseSplits {
 public:
  explicit PhaseSplits(const ConvPlan& plan) : plan_(plan) {}

  const Phases* shared() const;
  const Phases* tight() const;  // The same object as `shared` where they do not differ.
  const Phases* paired() const;

 private:
  const ConvPlan& plan_;
  mutable std::optional<Phases> shared_, tight_, paired_;
};

}  // namespace tpe::cpu
