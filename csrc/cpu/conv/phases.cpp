#include "cpu/conv/phases.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "cpu/conv/machine.h"

namespace tpe::cpu {
namespace {

// The same on one axis, where a family's shifts are evenly spaced.
struct AxisPhases {
  struct Family {
    Index first, shifts, members;
  };
  struct Tap {
    Index phase, shift;  // The second counts within the family.
  };

  AxisPhases(const ConvAxis& axis, Index anchor)
      : spacing(axis.dilation / std::gcd(axis.stride, axis.dilation)), taps(axis.kernel) {
    std::vector<Family> own(axis.stride, Family{0, 0, 0});
    for (Index k = 0; k < axis.kernel; ++k) {
      const Index at = k * axis.dilation - axis.offset + anchor, shift = floor_div(at, axis.stride);
      Family& family = own[at - shift * axis.stride];
      if (family.shifts == 0) family.first = shift;
      taps[k] = {at - shift * axis.stride, family.shifts++};
    }
    phases.reserve(axis.stride);
    for (Family& family : own) {
      auto found = std::find_if(families.begin(), families.end(), [&](const Family& other) {
        return other.first == family.first && other.shifts == family.shifts;
      });
      if (found == families.end()) found = families.insert(found, family);
      phases.push_back({found - families.begin(), found->members++});
    }
  }

  Index spacing;
  std::vector<Family> families;
  std::vector<Phases::Member> phases;
  std::vector<Tap> taps;
};

// The phases of the axes so far, times those of axis `a`.
void add_axis(Phases& all, int a, const AxisPhases& axis) {
  const Index kinds = axis.families.size();
  std::vector<Phases::Family> families;
  std::vector<Phases::Shift> shifts;
  families.reserve(all.families.size() * kinds);
  for (const Phases::Family& outer : all.families) {
    for (const AxisPhases::Family& inner : axis.families) {
      const Index family = families.size(), first = shifts.size();
      families.push_back({outer.members * inner.members, first, outer.shifts * inner.shifts});
      for (Index j = 0; j < outer.shifts * inner.shifts; ++j) {
        shifts.push_back({all.shifts[outer.first_shift + j / inner.shifts].by, family});
        shifts.back().by[a] = inner.first + j % inner.shifts * axis.spacing;
      }
    }
  }

  std::vector<Phases::Member> phases, taps;
  phases.reserve(all.phases.size() * axis.phases.size());
  taps.reserve(all.taps.size() * axis.taps.size());
  for (const Phases::Member& outer : all.phases) {
    for (const Phases::Member& inner : axis.phases) {
      phases.push_back({outer.of * kinds + inner.of,
                        outer.index * axis.families[inner.of].members + inner.index});
    }
  }
  for (const Phases::Member& outer : all.taps) {
    const Index family = all.shifts[outer.of].family;
    const Index shift = outer.of - all.families[family].first_shift;
    for (const AxisPhases::Tap& tap : axis.taps) {
      const Phases::Member& inner = axis.phases[tap.phase];
      const AxisPhases::Family& kind = axis.families[inner.of];
      taps.push_back(
          {families[family * kinds + inner.of].first_shift + shift * kind.shifts + tap.shift,
           outer.index * kind.members + inner.index});
    }
  }
  all.families = std::move(families);
  all.shifts = std::move(shifts);
  all.phases = std::move(phases);
  all.taps = std::move(taps);
}

bool is_dilated(const ConvAxis& axis) { return axis.stride % axis.dilation != 0; }

bool applies(const ConvPlan& plan, Phases::Numbering numbering) {
  constexpr double kMaxPhases = 4096, kMaxTaps = 16384;
  const bool apart = numbering == Phases::Numbering::kApart;
  bool differs = numbering == Phases::Numbering::kShared;
  double phases = 1, taps = 1, halo = 1;
  for (const ConvAxis* axis = plan.axes; axis != plan.axes + plan.rank; ++axis) {
    phases *= axis->stride, taps *= axis->kernel;
    halo *= apart && is_dilated(*axis) ? axis->kernel : axis->reach() / axis->stride + 1;
    differs |= apart ? is_dilated(*axis) : floor_mod(axis->offset, axis->stride) != 0;
  }
  return differs && phases <= kMaxPhases && taps <= kMaxTaps &&
         halo * phases * sizeof(float) <= machine::kMaxTileBytes;
}

// Moves the shifts along the dilated axes out of the halo, and into pieces.
void cut_into_pieces(Phases& phases, const ConvPlan& plan) {
  std::map<Extents, Index> numbers;
  phases.pieces.clear();
  for (Phases::Shift& shift : phases.shifts) {
    Extents by{};
    for (int a = 0; a < plan.rank; ++a) {
      if (!is_dilated(plan.axes[a])) continue;
      by[a] = std::exchange(shift.by[a], 0);
      phases.low[a] = phases.high[a] = 0;
    }
    const auto [entry, is_new] = numbers.emplace(by, phases.pieces.size());
    if (is_new) phases.pieces.push_back(by);
    shift.piece = entry->second;
  }
}

}  // namespace

const Phases* PhaseSplits::get(Phases::Numbering numbering) const {
  std::optional<Phases>& phases = known_[static_cast<int>(numbering)];
  if (!phases && applies(plan_, numbering)) phases.emplace(plan_, numbering);
  return phases ? &*phases : nullptr;
}

const Phases* PhaseSplits::tightest() const {
  const Phases* tight = get(Phases::Numbering::kTight);
  return tight ? tight : get(Phases::Numbering::kShared);
}

Phases::Phases(const ConvPlan& plan, Numbering numbering)
    : rank(plan.rank), families{{1, 0, 1}}, shifts{{{}, 0}}, phases{{0, 0}}, taps{{0, 0}} {
  for (int a = 1; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    anchor[a] = numbering == Numbering::kTight ? 0 : floor_mod(axis.offset, axis.stride);
    low[a] = floor_div(anchor[a] - axis.offset, axis.stride);
    high[a] = floor_div(anchor[a] - axis.offset + axis.reach() - 1, axis.stride);
    add_axis(*this, a, AxisPhases(axis, anchor[a]));
  }
  for (const Family& family : families) largest_family = greater(largest_family, family.members);
  if (numbering == Numbering::kApart) cut_into_pieces(*this, plan);
}

Tiling Phases::tiling(const ConvPlan& plan, const Extents& unit) const {
  Extents extent{}, halo{};
  for (int a = 0; a < rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    extent[a] =
        plan.target == Target::kX ? axis.x_size : ceil_div(axis.y_extent + anchor[a], axis.stride);
    halo[a] = high[a] - low[a];
  }
  return {rank, extent, halo, unit};
}

double Phases::least_positions() const {
  double positions = 1;
  for (int a = 0; a < rank; ++a) positions *= 1 + 2.0 * (high[a] - low[a]);
  return positions;
}

Box Phases::source_box(Box box, bool from_y, Index piece) const {
  for (int a = 0; a < rank; ++a) {
    box.begin[a] += from_y ? pieces[piece][a] + low[a] : -pieces[piece][a] - high[a];
    box.size[a] += high[a] - low[a];
  }
  return box;
}

Extents Phases::displacement(const Shift& shift, bool from_y) const {
  Extents by{};
  for (int a = 0; a < rank; ++a) by[a] = from_y ? shift.by[a] - low[a] : high[a] - shift.by[a];
  return by;
}

Indices Phases::tap_phases() const {
  Indices first_member{0}, phase_of(phases.size()), result;
  for (const Family& family : families)
    first_member.push_back(first_member.back() + family.members);
  for (size_t p = 0; p < phases.size(); ++p)
    phase_of[first_member[phases[p].of] + phases[p].index] = p;
  result.reserve(taps.size());
  for (const Member& tap : taps) {
    result.push_back(phase_of[first_member[shifts[tap.of].family] + tap.index]);
  }
  return result;
}

}  // namespace tpe::cpu
