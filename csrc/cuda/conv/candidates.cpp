#include "cuda/conv/candidates.h"

#include <algorithm>

#include "cuda/conv/volume.h"

namespace tpe::cuda {
namespace {

struct GemmShape {
  Algorithm algorithm;
  int rows, columns;
};
constexpr GemmShape kGemmShapes[] = {{Algorithm::kGemm128x128, 128, 128},
                                     {Algorithm::kGemm64x256, 64, 256},
                                     {Algorithm::kGemm128x64, 128, 64},
                                     {Algorithm::kGemm64x128, 64, 128},
                                     {Algorithm::kGemm32x256, 32, 256}};
// Two kernels leave a place on the selector's short list for the way round cuDNN.
constexpr size_t kMostBesideStock = 2;
// A kernel whose estimate is this many times a library's is not worth a timing.
constexpr double kHopeless = 16;
constexpr double kHalfProductsPerSecond = 120e12;

// Whether a warp that runs along the last axis reads and writes neighbours.
bool has_adjacent_positions(const ConvPlan& plan) {
  const ConvAxis& last = plan.axes[plan.rank - 1];
  return plan.rank > 1 && last.x_stride <= 1 && last.y_stride <= 1;
}

}  // namespace

void Candidate::run(Context& context, const ConvData& data) const {
  noted(algorithm);
  schedule.run(context, data);
  if (bias.run && data.bias) bias.run(context, data);
}

double pass_seconds(const ConvPlan& plan, Target tensor) {
  return kLaunchSeconds +
         2.0 * element_count(plan, tensor) * size_of(plan.number) / kBytesPerSecond;
}

double library_seconds(const ConvPlan& plan) {
  const double products = 1.0 * element_count(plan, Target::kW) * plan.total(&ConvAxis::x_size);
  return (pass_seconds(plan, Target::kX) + pass_seconds(plan, Target::kY)) / 2 +
         products * size_of(plan.number) / 2 / kHalfProductsPerSecond;
}

select::Candidates candidates(const ConvPlan& plan, bool has_stock, bool tensor_cores,
                              const select::Wishes& wishes) {
  const bool is_contest = has_stock && !wishes.forced;
  if (is_contest && !has_adjacent_positions(plan)) return {};
  select::Candidates list;
  const auto add = [&](Algorithm algorithm, std::optional<Schedule> schedule) {
    if (!schedule || (is_contest && schedule->seconds > kHopeless * library_seconds(plan))) return;
    const auto candidate = std::make_shared<Candidate>();
    candidate->name = name_of(algorithm), candidate->algorithm = algorithm;
    candidate->estimate = schedule->seconds;
    candidate->needs_timing = has_stock;
    candidate->schedule = std::move(*schedule);
    if (plan.target == Target::kW) candidate->bias = schedule_bias(plan);
    list.push_back(candidate);
  };
  add(Algorithm::kDepthwise, schedule_depthwise(plan));
  // The tensor cores never run without a check against stock's result.
  if (tensor_cores && (wishes.forced || (has_stock && !plan.depthwise()))) {
    for (const auto& [algorithm, rows, columns] : kGemmShapes) {
      add(algorithm, schedule_implicit_gemm(plan, rows, columns));
    }
  }
  if (!is_contest) add(Algorithm::kGeneral, schedule_general(plan));
  if (is_contest && list.size() > kMostBesideStock) {
    std::stable_sort(list.begin(), list.end(),
                     [](auto& a, auto& b) { return a->estimate < b->estimate; });
    list.resize(kMostBesideStock);
  }
  return list;
}

}  // namespace tpe::cuda
