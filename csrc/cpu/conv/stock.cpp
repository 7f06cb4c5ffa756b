#include "cpu/conv/stock.h"

#include <algorithm>
#include <cmath>

#include "cpu/conv/live_terms.h"
#include "cpu/conv/machine.h"
#include "cpu/runtime/instruction_set.h"

namespace tpe::cpu {
namespace {

using namespace machine::stock;

// Stock takes about this long over the smallest call, and its fixed cost is all that counts there.
constexpr double kLeastCallCycles = 12000, kTinyProducts = 1 << 14;
// Ours must promise this many times stock's speed: on the processors that the estimates were fitted
// on, on the others, and where stock has instructions for a half type that our kernels do not use.
constexpr double kMargin = 1.05, kUnfittedMargin = 1.25, kUnitsMargin = 2;
constexpr double kDenseUnitsMargin = 4;  // Dense layers are what those instructions are for.

// These write from registers to the tensor, and their estimates leave out next to nothing.
constexpr std::string_view kLean[] = {"pointwise", "pixel_gemm", "matrix_vector",
                                      "depthwise_pixels", "small_groups"};

struct Counts {
  explicit Counts(const ConvPlan& plan)
      : positions(plan.total(&ConvAxis::x_size)),
        taps(plan.total(&ConvAxis::kernel)),
        pairs(1.0 * plan.groups * plan.x_channels * plan.y_channels),
        x(positions * plan.groups * plan.x_channels),
        y(1.0 * plan.total(&ConvAxis::y_extent) * plan.groups * plan.y_channels) {
    for (const ConvAxis* axis = plan.axes; axis != plan.axes + plan.rank; ++axis) {
      dilated |= axis->dilation > 1, extended |= axis->y_mode != Mode::kConstant;
    }
  }

  double positions, taps, pairs, x, y;  // `pairs` counts channels, and the last two elements.
  bool dilated = false, extended = false;
};

// Torch's own rule for leaving a call out of oneDNN.
bool unfolds(const ConvPlan& plan, const Counts& counts) {
  const int last = plan.rank - 1;
  const bool large_kernel =
      last > 1 && lesser(plan.axes[last].kernel, plan.axes[last - 1].kernel) > 3;
  return plan.number == Number::kFloat64 ||
         (plan.groups == 1 && plan.axes[0].x_size == 1 && !large_kernel &&
          (plan.transposed ? counts.x : counts.y) <= kUnfoldedElements);
}

// The kind of kernel that oneDNN is likely to run.
const Costs& onednn_kernel(const ConvPlan& plan, const Counts& counts, bool has_units) {
  const bool channels_last =
      plan.x_channel_stride == 1 && plan.y_channel_stride == 1 && plan.rank > 2;
  const Target target = plan.target;
  if (plan.depthwise() && plan.groups > 1) {
    const bool volume = plan.rank > 3, to_x = target == Target::kX;
    if (plan.groups < kFewChannels || (counts.dilated && (volume || !to_x)) ||
        (volume && !(to_x && channels_last))) {
      return kGemm;
    }
    if (target != Target::kW) return channels_last ? kDepthwiseChannelsLast : kDepthwise;
    const bool direct = plan.rank == 3 && !plan.transposed && plan.axes[2].kernel <= 3 &&
                        plan.axes[1].y_size >= plan.axes[1].kernel;
    return direct ? kDepthwiseToW : kGemm;
  }
  // With instructions for a half type, it has direct kernels for narrow groups too.
  const bool is_narrow =
      plan.groups > 1 ? lesser(plan.x_channels, plan.y_channels) < kFewChannels
                      : channels_last && target == Target::kY && plan.y_channels < kFewChannels;
  if (is_narrow && !(has_units && channels_last)) return kGemm;
  const bool of_frames =
      plan.y_channels == 1 && plan.axes[plan.rank - 1].stride >= machine::kLeastFrame;
  if (of_frames && target == Target::kX) return kGemm;
  if (channels_last) return target == Target::kW ? kChannelsLastToW : kChannelsLast;
  return target == Target::kW ? kToW : target == Target::kY ? kToY : kToX;
}

// The instructions for this half type that stock has and our kernels do not use. The processors
// with AMX also have some for float16.
BFloat16Units units_for(Number number) {
  const BFloat16Units units = bfloat16_units();
  if (number == Number::kBFloat16) return units;
  return number == Number::kFloat16 && units == BFloat16Units::kMatrices
             ? BFloat16Units::kDotProducts
             : BFloat16Units::kNone;
}

}  // namespace

double stock_cycles(const Candidate& best, bool is_stocks_own) {
  const ConvPlan& plan = best.plan();
  const Counts counts(plan);
  // A tiny call is over too soon to matter, and our own layers keep our kernels' guarantees.
  if (is_stocks_own && counts.pairs * counts.taps * counts.positions < kTinyProducts)
    return kLeastCallCycles;
  if (best.schedule.cycles < machine::kTinyCycles) {
    const bool sets_nothing_up =
        size_of(plan.number) > 2 && plan.groups == 1 && unfolds(plan, counts);
    return sets_nothing_up ? best.schedule.cycles + kLeastCallCycles : HUGE_VAL;
  }

  const BFloat16Units units = units_for(plan.number);
  const bool has_units = units != BFloat16Units::kNone;
  const bool is_dense = lesser(plan.x_channels, plan.y_channels) >= kDenseChannels;
  // AMX multiplies 16 times as fast as vectors of float32, and Winograd saves at most 4.6.
  if (units == BFloat16Units::kMatrices && is_dense) return kMatrixCallCycles;

  const double weights = counts.pairs * counts.taps, batch = plan.axes[0].x_size;
  const bool half = size_of(plan.number) == 2, unfolded = !half && unfolds(plan, counts);
  const bool emulated = stock_emulates(plan.number);
  const Costs& costs = emulated                            ? kGemm
                       : !unfolded                         ? onednn_kernel(plan, counts, has_units)
                       : counts.dilated || plan.transposed ? kUnfoldedSerially
                                                           : kUnfolded;
  // A channels-last kernel fills whole vectors with result channels.
  const Index lanes = lanes_of(plan.number),
              results = plan.target == Target::kY ? plan.y_channels : plan.x_channels;
  const double filled =
      &costs == &kChannelsLast && !has_units ? 1.0 * results / round_up(results, lanes) : 1;
  const double rate = 2 * lanes * filled * (has_units ? 2 : 1);
  const double theirs =
      counts.pairs *
          (costs.product * counts.taps * counts.positions + costs.live_product * live_pairs(plan)) /
          rate +
      costs.weight * weights * (unfolded ? batch : 1) +
      costs.column * counts.taps * counts.positions * plan.groups * plan.y_channels +
      costs.element * (counts.x + counts.y) + costs.matrix * batch * plan.groups + costs.call +
      kPadCycles * counts.extended * counts.y;

  // What every algorithm of ours pays beside its estimate.
  const double setup = kOurChannelCycles * plan.groups * (plan.x_channels + plan.y_channels) +
                       kOurTapCycles * counts.taps + kOurWeightCycles * weights + kOurCallCycles;
  const bool is_lean = std::ranges::count(kLean, best.name) > 0;
  const double beside =
      kOurElementCycles * (counts.x + counts.y) +
      (is_lean ? kLeastCallCycles : setup * (best.schedule.pack ? kPackedShare : 1));
  const double margin = has_units               ? (is_dense ? kDenseUnitsMargin : kUnitsMargin)
                        : is_fitted_processor() ? kMargin
                                                : kUnfittedMargin;
  return theirs * (emulated ? kEmulatedScale : 1) / margin - beside;
}

bool stock_emulates(Number number) {
  return size_of(number) == 2 && units_for(number) == BFloat16Units::kNone;
}

}  // namespace tpe::cpu
