#include "bindings/cuda/pass.h"

#include <cmath>

#include "cuda/conv/candidates.h"
#include "cuda/layout/layout.h"
#include "cuda/runtime/index.h"

namespace tpe {
namespace {

constexpr std::string_view kChannelsLast = cuda::name_of(cuda::Algorithm::kChannelsLast);

// Stock's own way, or with our passes around its channels-last kernel.
struct StockCandidate : select::Candidate {
  StockLayer layer;
};

// A 1-D layer cannot be channels-last, so it becomes one of height 1.
Indices planar(Indices values, size_t axis, Index value) {
  if (values.size() == axis + 1) values.insert(values.begin() + axis, value);
  return values;
}

}  // namespace

Results Cuda::convolve(const Pass& pass) {
  CudaPass device(pass);
  return device.run(*device.select().candidate);
}

select::Selection CudaPass::select(bool may_time) {
  const bool rounds = pass_.number == Number::kFloat32 && cudnn_.allows_tf32;
  Indices context{pass_.first->get_device_index(), cudnn_.is_enabled,   cudnn_.benchmarks, rounds,
                  pass_.bias || pass_.sums_bias,   epilogue_ != nullptr};
  return select::select({pass_.target,
                         pass_.number,
                         pass_.layouts,
                         pass_.arguments,
                         std::move(context),
                         {pass_.bias_stride()}},
                        *this, may_time);
}

select::Candidates CudaPass::candidates(const select::Wishes& wishes) {
  const ConvPlan plan = pass_.plan();
  const std::optional<StockLayer> layer = as_stock_layer(pass_.layouts, pass_.arguments, true);
  select::Candidates found;
  const auto add_stock = [&](std::string_view name, double seconds) {
    const auto candidate = std::make_shared<StockCandidate>();
    candidate->name = name, candidate->estimate = seconds, candidate->layer = *layer;
    candidate->needs_timing = !candidate->is_stock();
    found.push_back(candidate);
  };
  if (!layer) device_.check_can_run();
  if (const cuda::Abilities& abilities = device_.abilities(); abilities.obstacle.empty()) {
    const bool may_round = plan.number != Number::kFloat32 || cudnn_.allows_tf32;
    found = cuda::candidates(plan, layer.has_value(), abilities.tensor_cores && may_round, wishes);
    const bool is_wanted = !wishes.forced || wishes.forced == select::code_of(kChannelsLast);
    if (layer && is_wanted && can_run_channels_last(*layer)) {
      add_stock(kChannelsLast, cuda::library_seconds(plan) + cuda::pass_seconds(plan, Target::kX) +
                                   cuda::pass_seconds(plan, Target::kY));
    }
  }
  if (layer) add_stock(select::kStock, cuda::library_seconds(plan));
  return found;
}

ConvData CudaPass::data(const Results& results) const {
  ConvData data = pass_.data(results);
  data.epilogue = epilogue_;
  return data;
}

Results CudaPass::run(const select::Candidate& candidate) {
  if (!candidate.is_stock() && candidate.name != kChannelsLast) {
    Cuda device(*pass_.first);  // Its workspace ends with this run.
    const Results results = pass_.allocate(device);
    static_cast<const cuda::Candidate&>(candidate).run(device, data(results));
    return results;
  }
  const StockLayer& layer = static_cast<const StockCandidate&>(candidate).layer;
  if (!candidate.is_stock()) return run_channels_last(layer);
  if (!epilogue_) return run_in_stock<Cuda>(pass_, layer, *pass_.first);
  Pass unbiased = pass_;  // The epilogue adds the bias, which saves stock a pass.
  unbiased.bias.reset();
  const Results results = run_in_stock<Cuda>(unbiased, layer, *pass_.first);
  cuda::finish_target(device_, pass_.plan(), data(results));
  return results;
}

bool CudaPass::can_run_channels_last(const StockLayer& layer) const {
  const Layout &source = pass_.layouts[pass_.source()], &result = pass_.layouts[pass_.target];
  const bool is_forward = pass_.target == pass_.arguments.output();
  return cudnn_.is_enabled && pass_.target != Target::kW && layer.crop.empty() &&
         (is_forward || layer.widths.empty()) && !is_channels_last(source) &&
         !is_channels_last(result) && cuda::can_change_layout(pass_.number, result.sizes) &&
         cuda::can_pad_to_channels_last(pass_.number, source, layer.widths, layer.modes) &&
         pass_.bias_stride() * result.sizes[1] < cuda::kMaxCount32;
}

Results CudaPass::run_channels_last(const StockLayer& layer) {
  cuda::noted(cuda::Algorithm::kChannelsLast);
  const Layout& source = pass_.layouts[pass_.source()];
  const Layout made = dense_layout(planar(pass_.layouts[pass_.target].sizes, 2, 1), true);
  const int32_t dtype = dtype_code(*pass_.first);
  const auto convolve = [&] {
    const Tensor last =
        device_.allocate(dense_layout(planar(layer.padded(source.sizes), 2, 1), true), dtype);
    cuda::pad_to_channels_last(device_, pass_.number, source, layer.widths, layer.modes,
                               pass_.first->const_data_ptr(), last.mutable_data_ptr());
    const Tensor weight =
        source.rank() == 3 ? torch::stable::unsqueeze(*pass_.second, 2) : *pass_.second;
    const auto& [stride, padding, dilation, transposed, extra, groups] = layer.geometry;
    const stock::Geometry geometry{planar(stride, 0, 1),   planar(padding, 0, 0),
                                   planar(dilation, 0, 1), transposed,
                                   planar(extra, 0, 0),    groups};
    if (pass_.target == pass_.arguments.output())
      return stock::convolution(last, weight, std::nullopt, geometry);
    return stock::convolution_backward(last, device_.allocate(made, dtype), weight, {}, geometry,
                                       {1, 0, 0})[0];
  };
  const Tensor sums = with_layout<Cuda>(convolve(), made);
  const Results results = pass_.allocate(device_);
  cuda::to_channels_first(device_, made.sizes, sums.const_data_ptr(), pass_.plan(), data(results));
  return results;
}

std::optional<Contest::Tolerance> CudaPass::tolerance() const {
  const double second = largest(*pass_.second), term = largest(*pass_.first) * second;
  if (!(term > 0 && std::isfinite(term))) return std::nullopt;
  const double growth = std::sqrt(pass_.terms()) / 10;
  return Tolerance{share_of(pass_.number, cudnn_.allows_tf32), term * growth, second * growth};
}

}  // namespace tpe
