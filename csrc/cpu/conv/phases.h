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
  };
  Phases(const ConvPlan& plan, Numbering numbering);

  // One tile of all the target's positions: those of x for kX, and otherwise q.
  Tiling tiling(const ConvPlan& plan, const Extents& unit) const;
  // A tile of fewer positions than this is mostly halo.
  double least_positions() const;
  // The box that a box of results is computed from, and where in it a shift's first source lies.
  Box source_box(Box box, bool from_y) const;
  Extents displacement(const Shift& shift, bool from_y) const;
  Indices tap_phases() const;

  int rank;
  Extents anchor{}, low{}, high{};  // The last two bound the shifts.
  std::vector<Family> families;
  std::vector<Shift> shifts;
  std::vector<Member> phases, taps;  // Both in row-major order.
  Index largest_family = 0;
};

// A call's phases in each numbering, worked out when they are first asked for. They are null where
// the tables or a tile's halo would be of an unreasonable size.
class PhaseSplits {
 public:
  explicit PhaseSplits(const ConvPlan& plan) : plan_(plan) {}

  const Phases* shared() const;
  const Phases* tight() const;  // The same object as `shared` where they do not differ.

 private:
  const ConvPlan& plan_;
  mutable std::optional<Phases> shared_, tight_;
};

}  // namespace tpe::cpu
