#include "bindings/cuda/contest.h"

#include <algorithm>
#include <cmath>

#include "bindings/stock/stock.h"
#include "select/tuning.h"

namespace tpe {
namespace {

// A getter of `at::Context`, by its name for the linker. On a torch without it, this is
// `otherwise`.
template <class... Arguments>
auto setting(const char* name, bool otherwise) {
  const auto context =
      reinterpret_cast<void* (*)()>(platform::find_in_torch("_ZN2at13globalContextEv"));
  const auto get = reinterpret_cast<bool (*)(void*, Arguments...)>(platform::find_in_torch(name));
  return [=](Arguments... arguments) {
    return context && get ? get(context(), arguments...) : otherwise;
  };
}

enum class Float32Op { kConv = 1 };  // Of `at::Float32Op`.
const auto cudnn_enabled = setting("_ZNK2at7Context16userEnabledCuDNNEv", false);
const auto cudnn_benchmark = setting("_ZNK2at7Context14benchmarkCuDNNEv", false);
const auto cudnn_deterministic = setting("_ZNK2at7Context18deterministicCuDNNEv", true);
const auto cudnn_tf32 = setting<std::optional<Float32Op>>(
    "_ZNK2at7Context14allowTF32CuDNNESt8optionalINS_9Float32OpEE", false);

}  // namespace

CudnnSettings::CudnnSettings()
    : is_enabled(cudnn_enabled()),
      benchmarks(cudnn_benchmark()),
      is_deterministic(cudnn_deterministic()),
      allows_tf32(is_enabled && cudnn_tf32(Float32Op::kConv)) {}

// Stock's operators make the check, so that it does not rest on the code that it is about.
double Contest::largest(const Tensor& tensor) {
  double value;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch_item_float64(call("aten::max", call("aten::abs", tensor)).get(), &value));
  return value;
}

double Contest::share_of(Number number, bool may_be_tf32) {
  return select::tolerance(number == Number::kFloat32 && may_be_tf32 ? Number::kFloat16 : number);
}

bool Contest::is_deterministic() {
  return !stock::is_reachable() || stock::is_deterministic() || cudnn_.is_deterministic;
}

bool Contest::can_time() {
  if (cuda::is_capturing(device_.stream())) return false;
  // A look at the operands waits for the stream, and a layer of zeros would ask for one for ever.
  // So after many in vain, only a few calls get one, until one of those can be timed.
  constexpr Index kPatience = 64, kPeriod = 61;
  static std::atomic<Index> in_vain{0};
  if (const Index before = in_vain++; before >= kPatience && before % kPeriod != 0) return false;
  const std::optional<Tolerance> found = tolerance();
  if (found) tolerance_ = *found, in_vain = 0;
  return found.has_value();
}

double Contest::time(const select::Candidate& candidate) {
  last_.reset();
  // A first run loads code, and under `cudnn.benchmark` makes a search that can take seconds.
  if (std::ranges::find(warm_, &candidate) == warm_.end()) {
    warm_.push_back(&candidate);
    run(candidate);
  }
  return cuda::seconds_on(device_.stream(), [&] { last_ = run(candidate); });
}

// A reference that has overflown vouches for nothing, so stock keeps that problem.
bool Contest::agrees_with_reference() {
  const auto agrees = [&](const Tensor& found, const Tensor& wanted, double scale) {
    const double most = tolerance_.share * (largest(wanted) + scale);
    has_overflown_ = !std::isfinite(most);
    return !has_overflown_ && largest(torch::stable::subtract(found, wanted)) <= most;
  };
  return agrees(last_->written, reference_->written, tolerance_.scale) &&
         (!last_->bias_gradient ||
          agrees(*last_->bias_gradient, *reference_->bias_gradient, tolerance_.bias_scale));
}

void Contest::warn(const std::string& message) {
  if (!has_overflown_) stock::warn(described(message));
}

}  // namespace tpe
