#include "bindings/device/cpu_pass.h"

#include <chrono>
#include <cmath>

#include "bindings/stock/envelope.h"
#include "cpu/conv/stock.h"
#include "select/tuning.h"

namespace tpe {
namespace {

struct StockCandidate : select::Candidate {
  std::optional<StockLayer> layer;
};

// The largest magnitude among `count` values, or NaN. Comparing bits lets the loop be vectorised.
template <class Value>
double largest(Index count, const Value& value) {
  using T = decltype(value(0));
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  Bits most = 0;
  for (Index i = 0; i < count; ++i) most = std::max(most, same_bits<Bits>(std::abs(value(i))));
  return same_bits<T>(most);
}

double largest(const Tensor& tensor, Number number) {
  const Tensor dense = with_layout<Cpu>(tensor, usual_layout(layout_of(tensor)));
  return with_number(number, [&]<class S>(S) {
    const S* values = static_cast<const S*>(dense.const_data_ptr());
    return largest(dense.numel(), [=](Index i) { return widen(values[i]); });
  });
}

// Where an overflow or a fused operand leaves the reference not finite, it rules nothing out. A
// null `result` stands for zeros.
double largest_error(const Tensor* result, const Tensor& reference, Number number) {
  return with_number(number, [&]<class S>(S) {
    const S* found = result ? static_cast<const S*>(result->const_data_ptr()) : nullptr;
    const S* wanted = static_cast<const S*>(reference.const_data_ptr());
    return largest(reference.numel(), [=](Index i) {
      const Sum<S> exact = widen(wanted[i]), error = (found ? widen(found[i]) : 0) - exact;
      return exact - exact == 0 ? error : 0;
    });
  });
}

// A copy of the source after a leaky ReLU, as the epilogue of a layer that does nothing else.
Tensor activated(const Pass& pass, double slope) {
  const Layout layout = usual_layout(pass.layouts[pass.source()]);
  Tensor copy = copy_with_layout<Cpu>(*pass.first, layout);
  const Index rank = layout.rank() - 2, channels = layout.sizes[1];
  const Indices ones(rank, 1), zeros(rank, 0);
  Indices kernel(rank + 2, 1);
  kernel[0] = channels;
  const ConvPlan identity =
      plan_conv(Target::kY, pass.number, {layout, dense_layout(kernel, false), layout},
                {ones, zeros, ones, channels, zeros}, 0);
  cpu::Epilogue epilogue;
  epilogue.activation.first = slope;
  cpu::finish_target(identity, {nullptr, nullptr, copy.mutable_data_ptr(), nullptr, &epilogue});
  return copy;
}

}  // namespace

select::Selection CpuPass::select(bool may_time) {
  Indices context = fused_.packed.form();
  context.insert(context.end(), {static_cast<Index>(caller_), torch::stable::get_num_threads(),
                                 fused_.input_slope != 1, fused_.epilogue.is_idle()});
  Indices details{reinterpret_cast<Index>(fused_.packed.data), same_bits<Index>(fused_.input_slope),
                  pass_.bias_stride()};
  return select::select({pass_.target, pass_.number, pass_.layouts, pass_.arguments,
                         std::move(context), std::move(details)},
                        *this, may_time);
}

select::Candidates CpuPass::candidates(const select::Wishes& wishes) {
  ConvPlan plan = pass_.plan();
  plan.input_slope = fused_.input_slope;
  select::Candidates found = cpu::candidates(plan, fused_.packed, wishes);

  const auto theirs = std::make_shared<StockCandidate>();
  theirs->layer = as_stock_layer(pass_.layouts, pass_.arguments);
  const bool is_tested = theirs->layer && is_in_envelope(pass_, *theirs->layer);
  const bool is_called = theirs->layer && caller_ == Caller::kStock;
  if ((is_tested || is_called) && !is_known_wrong(pass_)) {
    const auto& best =
        static_cast<const cpu::Candidate&>(*select::cheapest(found, wishes).candidate);
    theirs->name = select::kStock;
    theirs->estimate = cpu::stock_cycles(best, is_called) * cpu::kCycleSeconds;
    theirs->is_trusted = is_tested;
    found.push_back(theirs);
  }
  if (const auto change = tamper.load()) change(found);
  return found;
}

Results CpuPass::run(const select::Candidate& candidate) const {
  const auto fused = [&](ConvData data) {
    data.epilogue = fused_.epilogue.is_idle() ? nullptr : &fused_.epilogue;
    return data;
  };
  if (!candidate.is_stock()) {
    Cpu device(*pass_.first);
    Results results = pass_.allocate(device);
    const auto planned = [&](const Tensor& tensor, Target which) {
      return caller_ == Caller::kStock ? with_layout<Cpu>(tensor, pass_.layouts[which]) : tensor;
    };
    const Tensor first = planned(*pass_.first, pass_.source());
    const Tensor second = planned(*pass_.second, pass_.factor());
    static_cast<const cpu::Candidate&>(candidate).run(fused(pass_.data(results, first, second)));
    return results;
  }
  Results results = run_in_stock<Cpu>(
      pass_, *static_cast<const StockCandidate&>(candidate).layer,
      fused_.input_slope == 1 ? *pass_.first : activated(pass_, fused_.input_slope));
  check_matches("stock's result", results.written, *pass_.first);
  if (!fused_.epilogue.is_idle()) cpu::finish_target(pass_.plan(), fused(pass_.data(results)));
  return results;
}

// A warm-up on zeros would check nothing, and time only the paths that skip them.
bool CpuPass::can_time() {
  const double term = largest(*pass_.first, pass_.number) * largest(*pass_.second, pass_.number);
  tolerance_ = term * std::sqrt(pass_.terms()) / 10;
  return term > 0 && std::isfinite(term + (pass_.bias ? largest(*pass_.bias, pass_.number) : 0));
}

double CpuPass::time(const select::Candidate& candidate) {
  last_.reset();
  const auto start = std::chrono::steady_clock::now();
  last_ = run(candidate).written;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void CpuPass::keep_as_reference() {
  reference_ = last_;
  tolerance_ = (tolerance_ + largest_error(nullptr, *reference_, pass_.number)) *
               select::tolerance(pass_.number);
}

bool CpuPass::agrees_with_reference() {
  return largest_error(&*last_, *reference_, pass_.number) <= tolerance_;
}

}  // namespace tpe
