// The sums towards x and y as one form, and how a block stages what a tile of them reads.
//
// On each axis, element o of the target has (q, phase) = divmod(o + shift, phases), and sums over j
//
//   w[phase + first_tap + j * tap_step] * source[origin + q * scale + j * step].
//
// Towards x the stride is the `scale`, and towards y it is the `phases`. Towards w the roles are
// those towards x, and q runs over the positions of x that the sum has.
#pragma once

#include "cuda/conv/volume.h"
#include "cuda/runtime/index.h"

namespace tpe::cuda {

constexpr int kGatherAxes = kVolumeAxes + 1;  // The batch comes first.
constexpr int kLastAxis = kGatherAxes - 1;

// A `Window` for the kernels.
struct Reader {
  Fold<int> fold;
  int begin, extent, stride;

  Reader() = default;
  Reader(const Window& window)
      : fold(window.mode, window.size),
        begin(window.begin),
        extent(window.end - window.begin),
        stride(window.stride) {}

  // Negative where the sum leaves the position out.
  TPE_HOST_DEVICE int offset(int position) const {
    return within(position - begin, extent) ? fold(position) * stride : -1;
  }
};

// The sum of two offsets, which is negative if either is.
TPE_HOST_DEVICE inline int joined(int first, int second) {
  return (first | second) < 0 ? -1 : first + second;
}

struct GatherAxis {
  Reader source;
  int size, count;  // Of o and of q.
  int shift, origin, step, taps, first_tap, tap_step, kernel, target_stride, w_stride;
  Divider<int> scale, phases;

  // Negative where the phase has no tap j.
  TPE_HOST_DEVICE int w_offset(int phase, int j) const {
    const int tap = phase + first_tap + j * tap_step;
    return within(tap, kernel) ? tap * w_stride : -1;
  }
};

struct Gather {
  GatherAxis axes[kGatherAxes];
  int groups, sources, targets;  // The last two count the channels of one group.
  int source_channel_stride, target_channel_stride;
  int w_group_stride, w_source_stride, w_target_stride;
};

// Empty towards y with a stride and a dilation on one axis, and for strides of thousands.
std::optional<Gather> as_gather(const Volume& plan);

// One axis of a staged box: what `tile` neighbouring values of q read through `taps` neighbouring
// values of j. It is held as lines, in each of which neighbouring q read neighbouring slots.
//
// With a halo, line r has the positions whose remainder by the scale is r, and taps share them.
// Otherwise each tap has a line of its own, which is smaller where the dilation is long.
struct BoxAxis {
  Divider<int> tile, tiles;    // `tiles` of them cover the axis.
  Divider<int> length, slots;  // Of a line, and of all lines.
  int lines, gap;              // Neighbouring lines start `gap` positions apart.
  bool has_halo;

  BoxAxis() = default;
  BoxAxis(const GatherAxis& axis, Index tile, Index lines, Index length, bool has_halo)
      : tile(tile),
        tiles(ceil_div(axis.count, tile)),
        length(length),
        slots(lines * length),
        lines(lines),
        gap(has_halo ? 1 : axis.step),
        has_halo(has_halo) {}

  // The offset in the source of a slot, in the box that starts at these q and j.
  TPE_HOST_DEVICE int source_offset(const GatherAxis& axis, int q, int j, int slot) const {
    q += length.pop(slot);
    return axis.source.offset(axis.origin + q * axis.scale.value + j * axis.step + slot * gap);
  }

  // The slot that the box's first q reads through its tap j.
  TPE_HOST_DEVICE int slot_of(const GatherAxis& axis, int j) const {
    if (!has_halo) return j * length.value;
    int along = j * axis.step;
    const int line = axis.scale.pop(along);
    return line * length.value + along;
  }
};

// The size of a `BoxAxis`, which costs no division to find.
struct BoxShape {
  Index lines, length;
  bool has_halo;

  Index slots() const { return lines * length; }
};

// The smaller of the two forms.
BoxShape box_shape(const GatherAxis& axis, Index tile, Index taps);

inline BoxAxis box_axis(const GatherAxis& axis, Index tile, const BoxShape& shape) {
  return {axis, tile, shape.lines, shape.length, shape.has_halo};
}

// The tensor that a gather reads.
inline const void* read_by(Target target, const ConvData& data) {
  return target == Target::kY ? data.x : data.y;
}

}  // namespace tpe::cuda
