// `winograd`: Toom-Cook's F(m, r), on one axis or nested on two, for all three operators. With the
// matrices of simd/toom_cook.h, a tile of m results of one channel is
//
//   result tile = At ( sum over filters f and channels c of  (G w[f, c]) * (Bt source tile[f, c]) )
//
// A filter is up to r taps of one phase. A longer kernel is cut into groups of r = m taps, and
// group g of tile t reads the transformed tile t + g, so the source is transformed only once. The
// taps of any other axis are groups of one. At each point the sum is one GEMM, of tiles by result
// channels.
//
//   1. shape.cpp      splits each axis into phases, groups and tiles.
//   2. blocking.cpp   cuts the tiles into boxes and the channels into blocks, and estimates.
//   3. tiles.h        stages a box of the source and applies Bt.
//   4. filters.h      applies G to the weight: ahead of time, once for the call, or for each box.
//   5. forward.cpp    multiplies at each point, applies At and stores.
//
// weight_gradient.cpp applies A to the other tensor, sums over the tiles at each point, and then
// applies Gt.
//
// The transforms mix a whole tile, so their rounding follows its largest value, where a direct
// sum's follows only its own terms. These keep every result as exact as its terms allow:
//
//   exact.cpp         declines the operands whose users count on exact sums.
//   windows.h         finds the results whose window is empty, not finite, or far quieter than its
//                     tile, and direct_sums.h computes them.
//   audit.h           finds the channels of a weight gradient in which a tap's terms are too small
//                     for the rounding, and redo.cpp computes them.
#include "cpu/conv/conv.h"
#include "cpu/conv/live_terms.h"
#include "cpu/conv/machine.h"
#include "cpu/conv/winograd/blocking.h"
#include "cpu/conv/winograd/exact.h"

namespace tpe::cpu {
namespace {

using namespace winograd;

constexpr double kNeverChosen = 1e4;

// The number of a packed form.
Index form_of(int scheme, int axes) { return 2 * scheme + axes - 1; }

// Whether the first or the last tap meets only padding.
bool has_dead_tap(const ConvAxis& axis) {
  return terms_of(Target::kW, axis, 0).count <= 0 ||
         terms_of(Target::kW, axis, axis.kernel - 1).count <= 0;
}

std::optional<Blocking> best_blocking(const Request& request) {
  const ConvPlan& plan = request.plan;
  const PackedWeight* packed = request.packed;
  const Index wanted = forced_form();
  std::optional<Blocking> best;
  const auto offer = [&](std::optional<Blocking> other) {
    if (!other || (packed && !packed->data && packed_bytes(plan, *other) > packed->bytes)) return;
    if (!best || other->cycles < best->cycles) best = std::move(other);
  };
  for (int scheme = 0; scheme < kSchemeCount; ++scheme) {
    for (int axes = 1; axes <= kSchemes[scheme].axes; ++axes) {
      const Index form = form_of(scheme, axes);
      if (wanted >= 0 && wanted != form) continue;
      const std::optional<Shape> shape = Shape::of(plan, scheme, axes);
      if (!shape) continue;
      if (plan.target == Target::kW) {
        // The audit would have every channel redone.
        if (has_dead_tap(plan.axes[shape->inner]) || has_dead_tap(plan.axes[shape->outer]))
          continue;
        offer(gradient_blocking(plan, *shape));
      } else if (!packed) {
        offer(forward_blocking(plan, *shape, Weights::kShared));
        offer(forward_blocking(plan, *shape, Weights::kOnTheFly));
      } else if (packed->form == PackedWeight::kAnyForm || packed->form == form) {
        offer(forward_blocking(plan, *shape, Weights::kPacked));
      }
    }
  }
  return best;
}

}  // namespace

std::optional<Schedule> schedule_winograd(const Request& request) {
  const ConvPlan& plan = request.plan;
  if (!request.allow_spreading) return {};
  const std::optional<Blocking> found = best_blocking(request);
  if (!found) return {};
  Schedule schedule{found->cycles, found->thread_bytes, found->shared_bytes};
  if (plan.target != Target::kW && has_tiny_filters(plan)) schedule.cycles *= kNeverChosen;
  schedule.spreads = true;
  const void* packed = request.packed ? request.packed->data : nullptr;
  schedule.run = [&plan, blocking = *found, packed](const ConvData& data) {
    return plan.target == Target::kW ? weight_gradient(plan, blocking, data)
                                     : forward(plan, blocking, data, packed);
  };
  if (request.packed) {
    schedule.form = form_of(found->shape.scheme, found->shape.nested);
    schedule.packed_bytes = packed_bytes(plan, *found);
    schedule.pack = [&plan, blocking = *found](const void* weight, void* to) {
      pack(plan, blocking, weight, to);
    };
  }
  return schedule;
}

}  // namespace tpe::cpu
