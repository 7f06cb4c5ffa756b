#include "cpu/conv/winograd/shape.h"

#include <bitset>

namespace tpe::cpu::winograd {
namespace {

constexpr double kMaxFilters = 512, kMaxSpacing = 4096;

// Group g of tile t reads the transformed tile t + g, which takes as many taps as outputs.
bool suits(const Scheme& scheme, Index shifts) {
  return shifts == scheme.taps || (shifts > scheme.taps && scheme.outputs == scheme.taps);
}

}  // namespace

std::optional<Shape> Shape::of(const ConvPlan& plan, int scheme, int nested) {
  int found = 0, chosen[2] = {0, 0};
  for (int a = plan.rank - 1; a > 0; --a) {
    const ConvAxis& axis = plan.axes[a];
    if (axis.dilation > (axis.stride > 1 ? 1 : kMaxSpacing)) return {};
    if (found < nested && suits(kSchemes[scheme], ceil_div(axis.kernel, axis.stride))) {
      chosen[found++] = a;
    }
  }
  if (found < nested) return {};

  Shape shape;
  shape.rank = plan.rank, shape.scheme = scheme, shape.nested = nested;
  shape.inner = chosen[0], shape.outer = chosen[1];
  shape.to_y = plan.target == Target::kY;
  Extents anchor{};
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& given = plan.axes[a];
    Axis& axis = shape.axes[a];
    if (a > 0 && (a == shape.inner || a == shape.outer)) {
      axis.outputs = kSchemes[scheme].outputs, axis.taps = kSchemes[scheme].taps;
      axis.points = kSchemes[scheme].points();
    }
    axis.phases = given.stride, axis.shifts = ceil_div(given.kernel, given.stride);
    axis.groups = ceil_div(axis.shifts, axis.taps), axis.spacing = given.dilation;
    if (static_cast<double>(shape.filters()) * axis.phases * axis.groups > kMaxFilters) return {};
    // Phase 0 is that of the kernel's first tap, so the filters do not depend on the offset.
    anchor[a] = floor_mod(given.offset, given.stride);
    const Index low = -floor_div(given.offset, given.stride);
    axis.first_source = shape.to_y ? -low - (axis.shifts - 1) * axis.spacing : low;
    axis.origin = shape.to_y ? 0 : given.begin;
    axis.extent =
        shape.to_y ? ceil_div(given.y_extent + anchor[a], given.stride) : given.end - given.begin;
    if (axis.extent <= 0) return {};
    shape.kernel_[a] = given.kernel;
    shape.points *= axis.points, shape.filter_taps *= axis.taps;
    shape.phases *= axis.phases, shape.groups *= axis.groups;
  }
  shape.source = x_view(plan), shape.result = y_view(plan, anchor);
  shape.source_channels = plan.x_channels, shape.result_channels = plan.y_channels;
  shape.source_phases = 1, shape.result_phases = shape.phases;
  if (!shape.to_y) {
    std::swap(shape.source, shape.result);
    std::swap(shape.source_channels, shape.result_channels);
    std::swap(shape.source_phases, shape.result_phases);
  }
  return shape;
}

Tiling Shape::tiling() const {
  Extents extent{}, halo{}, unit{};
  for (int a = 0; a < rank; ++a) {
    const Axis& axis = axes[a];
    unit[a] = axis.outputs > 1 ? axis.spacing : 1;
    extent[a] = ceil_div(axis.extent, axis.outputs * unit[a]) * unit[a];
    halo[a] = axis.halo();
  }
  return {rank, extent, halo, unit};
}

Box Shape::result_box(Box box) const {
  for (int a = 0; a < rank; ++a) {
    box.begin[a] = box.begin[a] * axes[a].outputs + axes[a].origin;
    box.size[a] *= axes[a].outputs;
  }
  return box;
}

Box Shape::source_box(Box tiles) const {
  Box box = result_box(tiles);
  for (int a = 0; a < rank; ++a) {
    box.begin[a] += axes[a].first_source;
    box.size[a] += (axes[a].groups * axes[a].taps - 1) * axes[a].spacing;
  }
  return box;
}

Extents Shape::with_halo(Extents tiles) const {
  for (int a = 0; a < rank; ++a) tiles[a] += axes[a].halo();
  return tiles;
}

void Shape::list_corners(const Extents& tiles, const Extents& pitch, Indices& corners) const {
  // A transformed axis is two: runs of interleaved tiles, and the tiles of a run.
  Index size[kMaxConvAxes + 2], step[kMaxConvAxes + 2];
  int count = 0;
  for (int a = 0; a < rank; ++a) {
    const Index run = axes[a].outputs > 1 ? axes[a].spacing : 1;
    size[count] = tiles[a] / run, step[count++] = pitch[a] * run * axes[a].outputs;
    if (run > 1) size[count] = run, step[count++] = pitch[a];
  }
  corners.clear();
  for_each_index(count, size, step, step, 0, 0, [&](Index at, Index) { corners.push_back(at); });
}

Index Shape::tap_at(int a, Index phase, Index shift) const {
  const Axis& axis = axes[a];
  const Index tap = (to_y ? axis.shifts - 1 - shift : shift) * axis.phases + phase;
  return shift < axis.shifts && tap < kernel_[a] ? tap : -1;
}

Indices Shape::tap_slots() const {
  Indices slots{0}, longer;
  Index phase_step = phases * groups * filter_taps, group_step = groups * filter_taps;
  Index tap_step = filter_taps;
  for (int a = 1; a < rank; ++a) {
    const Axis& axis = axes[a];
    phase_step /= axis.phases, group_step /= axis.groups, tap_step /= axis.taps;
    longer.clear();
    for (Index slot : slots) {
      for (Index k = 0; k < kernel_[a]; ++k) {
        const Index shift = to_y ? axis.shifts - 1 - k / axis.phases : k / axis.phases;
        longer.push_back(slot + k % axis.phases * phase_step + shift / axis.taps * group_step +
                         shift % axis.taps * tap_step);
      }
    }
    slots.swap(longer);
  }
  return slots;
}

// Point 0 sees only a filter's first tap, and infinity only its last.
uint64_t Shape::live_on_axis(int a, Index phase, Index group) const {
  const Axis& axis = axes[a];
  uint64_t bits = 0;
  for (Index t = 0; t < axis.taps; ++t) {
    if (tap_at(a, phase, group * axis.taps + t) < 0) continue;
    const uint64_t infinity = uint64_t{1} << (axis.points - 1);
    bits |= ((infinity - 1) & ~uint64_t{1}) | (t == 0) | (t == axis.taps - 1 ? infinity : 0);
  }
  return bits;
}

std::vector<uint64_t> Shape::live_points() const {
  std::vector<uint64_t> live(filters());
  for (Index filter = 0; filter < filters(); ++filter) {
    uint64_t bits = 1;
    for (Index a = rank - 1, phase = filter / groups, group = filter % groups, row = 1; a > 0;
         --a) {
      const uint64_t own = live_on_axis(a, phase % axes[a].phases, group % axes[a].groups);
      const uint64_t inner_bits = std::exchange(bits, 0);
      for (Index p = 0; p < axes[a].points; ++p) bits |= (own >> p & 1) ? inner_bits << p * row : 0;
      phase /= axes[a].phases, group /= axes[a].groups, row *= axes[a].points;
    }
    live[filter] = bits;
  }
  return live;
}

double Shape::live_point_count() const {
  double count = 1;
  for (int a = 1; a < rank; ++a) {
    Index on_axis = 0;
    for (Index phase = 0; phase < axes[a].phases; ++phase) {
      for (Index group = 0; group < axes[a].groups; ++group) {
        on_axis += std::bitset<kMaxPoints>(live_on_axis(a, phase, group)).count();
      }
    }
    count *= on_axis;
  }
  return count;
}

Indices Shape::group_offsets(const Extents& pitch) const {
  Extents count{}, step{};
  for (int a = 0; a < rank; ++a) count[a] = axes[a].groups, step[a] = axes[a].spacing * pitch[a];
  Indices offsets;
  list_offsets(rank, count, step, offsets);
  return offsets;
}

}  // namespace tpe::cpu::winograd
