// Picks an algorithm for each call: the first that is both correct for it and suited to it. The
// thresholds come from counting instructions and memory traffic, not from timing.
#include <atomic>
#include <cmath>
#include <initializer_list>

#include "cuda/algorithms.h"

namespace tpe::cuda {
namespace {

std::atomic<Index> forced{-1}, used{0};

struct Candidate {
  Algorithm algorithm;
  bool correct;
  bool suited = true;
};

// The general kernels take whatever is left.
Algorithm choose(std::initializer_list<Candidate> candidates) {
  const Index wanted = forced.load(std::memory_order_relaxed);
  Algorithm chosen = Algorithm::kGeneral;
  for (const Candidate& candidate : candidates) {
    if (candidate.correct &&
        (wanted < 0 ? candidate.suited : wanted == static_cast<Index>(candidate.algorithm))) {
      chosen = candidate.algorithm;
      break;
    }
  }
  used.fetch_or(Index{1} << static_cast<int>(chosen), std::memory_order_relaxed);
  return chosen;
}

// A direct kernel spends about 8 instructions on a multiplication. A product spends about 45 on a
// row of 16, and needs a long k to make up for staging its output.
bool suits_direct(const Volume& plan, const Contraction& product) {
  // Unlike the others, the direct kY and kX cannot share a sum between threads.
  const bool fills_gpu = plan.target == Target::kW || product.output_count >= 1 << 16;
  if (!fills_gpu && product.k.count() >= 512) return false;
  return product.n.count() < 6 || product.k.count() < 16 || plan.depthwise();
}

// Compares the entries computed, tile overhang included. Thin tiles take twice the loads.
bool suits_thin(const Contraction& product) {
  const auto covered = [&](double rows, double columns) {
    return std::ceil(product.m.count() / rows) * std::ceil(product.n.count() / columns);
  };
  return 3 * covered(256, 16) < 2 * covered(64, 64);
}

void run(Context& context, const ConvPlan& plan, const ConvData& data) {
  const bool to_w = plan.target == Target::kW;
  const std::optional<Volume> volume = as_volume(plan);
  const std::optional<Contraction> contraction =
      volume && data.x ? as_contraction(*volume, data) : std::nullopt;
  switch (choose({
      {Algorithm::kFewPositions, volume && can_few_positions(*volume, data),
       plan.in_channels >= 16},
      {Algorithm::kDirect, volume && (to_w || can_gather(*volume)),
       !contraction || suits_direct(*volume, *contraction)},
      {Algorithm::kThinProduct, contraction.has_value(), contraction && suits_thin(*contraction)},
      {Algorithm::kSquareProduct, contraction.has_value()},
  })) {
    case Algorithm::kFewPositions:
      return few_positions(context, *volume, data);
    case Algorithm::kDirect:
      return (to_w ? direct_weight : direct)(context, *volume, data);
    case Algorithm::kThinProduct:
      return product(context, *contraction, true);
    case Algorithm::kSquareProduct:
      return product(context, *contraction, false);
    default:
      return conv_general(context, plan, data);
  }
}

// The bias gradient is the weight gradient of a depthwise layer with one tap, whose input is ones.
// The gradient that is summed, which is x in a plain layer, takes the place of its y.
ConvPlan plan_bias_gradient(const ConvPlan& plan) {
  ConvPlan sums = plan;
  sums.groups = plan.biased_channels();
  sums.in_channels = sums.out_channels = 1;
  sums.y_channel_stride = plan.transposed ? plan.y_channel_stride : plan.x_channel_stride;
  sums.x_channel_stride = sums.w_out_stride = 0;
  sums.w_in_stride = 1;
  for (int a = 0; a < plan.rank; ++a) {
    const Window grad = plan.transposed ? y_window(plan.axes[a]) : x_window(plan.axes[a]);
    const Index size = grad.size;
    sums.axes[a] = {size, size, 1, 1, 1, 0, 0, grad.stride, 0, 0, size, Mode::kConstant};
  }
  return sums;
}

}  // namespace

void pad(Context& context, const PadPlan& plan, Index element_size, const Fill& fill,
         const void* plain, void* padded) {
  const PadCall call{plan, element_size, fill, plain, padded};
  const Algorithm algorithm = choose({{Algorithm::kRows, can_pad_rows(call, false)},
                                      {Algorithm::kRows64, can_pad_rows(call, true)}});
  if (algorithm == Algorithm::kGeneral) return pad_general(context, call);
  pad_rows(context, call, algorithm == Algorithm::kRows64);
}

void pad_adjoint(Context& context, const PadPlan& plan, Number number, const void* padded,
                 void* plain) {
  const AdjointCall call{plan, number, padded, plain};
  const Algorithm algorithm = choose({{Algorithm::kRows, can_adjoint_rows(call, false)},
                                      {Algorithm::kRows64, can_adjoint_rows(call, true)}});
  if (algorithm == Algorithm::kGeneral) return adjoint_general(context, call);
  adjoint_rows(context, call, algorithm == Algorithm::kRows64);
}

void convolve(Context& context, const ConvPlan& plan, const ConvData& data) {
  run(context, plan, data);
  if (plan.target == Target::kW && data.bias) {
    run(context, plan_bias_gradient(plan),
        {nullptr, data.bias, plan.transposed ? data.y : data.x, nullptr});
  }
}

Index force(Index algorithm) {
  const Index last = static_cast<Index>(Algorithm::kGeneral);
  check(algorithm >= -1 && algorithm <= last, "algorithm must be from -1 to ", last, ", got ",
        algorithm);
  forced = algorithm;
  return used.exchange(0);
}

}  // namespace tpe::cuda
