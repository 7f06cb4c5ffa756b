// `enable`'s kernels for `aten::convolution` and `aten::convolution_backward`.
//
// A call is judged in order of cost: its arguments, the chooser's estimate, which each thread keeps
// for the calls that it has met, and last whether the strides of stock's result are known.
#include <memory>

#include "bindings/enable/enable.h"
#include "bindings/stock/hand_off.h"
#include "cpu/runtime/instruction_set.h"

namespace tpe::enable {
namespace {

using torch::stable::detail::from;
using torch::stable::detail::to;

// Stock takes about this long over the smallest call. Ours is left a tiny one only if it is done by
// then.
constexpr double kStockCallCycles = 12000, kTinyProducts = 1 << 14;
constexpr Reason kSlower = "stock is faster";
constexpr Reason kUnknownStrides = "stock's strides for it are not known";

// What the chooser said of one call. Planning takes as long as a small layer does.
struct Planned {
  Planned(Indices key, const ConvPlan& plan, Layout layout, bool channels_last)
      : key(std::move(key)),
        plan(plan),
        choice(this->plan),
        layout(std::move(layout)),
        channels_last(channels_last),
        loses(prefers_stock(choice)) {}

  const Indices key;
  const ConvPlan plan;
  const cpu::Choice choice;
  const Layout layout;  // The result's.
  const bool channels_last, loses;
};

// By the hash of their keys. A newcomer takes the place of the call before it.
thread_local std::array<std::shared_ptr<const Planned>, 512> planned_calls;

// Stock repeats a list of one value for every axis.
Index at(const Indices& values, Index a) { return values[values.size() == 1 ? 0 : a]; }

// The layout in which stock sees a 1-D layer's tensor: as a 2-D one of height 1.
Layout as_2d(Layout layout) {
  layout.strides.insert(layout.strides.begin() + 2, layout.sizes[2] * layout.strides[2]);
  layout.sizes.insert(layout.sizes.begin() + 2, 1);
  return layout;
}

// `torch.jit.trace` records not `aten::convolution`, but the operator that stock's kernel calls.
// The stable ABI cannot see the tracer, so this asks an operator that has a kernel on its key.
bool is_tracing(const Tensor& tensor) {
  StableIValue stack[] = {from(tensor)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("_torch_pad_ext::is_tracing", "", stack, TORCH_ABI_VERSION));
  return to<bool>(stack[0]);
}

template <bool kAnswer>
bool answer(const Tensor&) {
  return kAnswer;
}

class Call {
 public:
  // `grad` is null in the forward pass.
  Call(const Tensor* grad, const Tensor& input, const Tensor& weight,
       const std::optional<Tensor>& bias, const stock::Geometry& geometry)
      : grad_(grad),
        input_(input),
        weight_(weight),
        bias_(bias && bias->defined() ? &*bias : nullptr),
        geometry_(geometry),
        doubt(check_arguments()) {}

  Target output() const { return geometry_.transposed ? Target::kY : Target::kX; }
  Target input() const { return geometry_.transposed ? Target::kX : Target::kY; }
  Index out_channels() const { return output_sizes_[1]; }

  // Calls `use(choice, layout)` if we should compute `target`, and otherwise says why not.
  template <class Use>
  Reason decide(Target target, const Use& use) const {
    if (doubt) return doubt;
    if (!number_of(dtype_of(input_))) return "its dtype";
    const std::shared_ptr<const Planned> planned = recall(target);
    if (!planned) return kUnknownStrides;
    if (planned->loses) return kSlower;
    const bool is_tiny = products_ < kTinyProducts && forced_maker == Maker::kFaster;
    if (is_tiny && planned->choice.cycles() > kStockCallCycles) return "it is tiny";
    if (planned->channels_last && !stays_channels_last(target, planned->layout))
      return kUnknownStrides;
    if (!grad_ && is_tracing(input_)) return "torch.jit.trace is recording";
    checked_layout("input", input_);
    checked_layout("weight", weight_);
    if (grad_) checked_layout("grad_output", *grad_);
    if (bias_) checked_layout("bias", *bias_);
    use(planned->choice, planned->layout);
    return nullptr;
  }

  // Empty where stock should compute `target`, or where memory ran out, which stock reports in its
  // own words. The bias's gradient comes with the weight's, if `bias_grad` is not null.
  std::optional<Tensor> compute(Target target, std::optional<Tensor>* bias_grad = nullptr) const {
    std::optional<Tensor> result;
    decide(target, [&](const cpu::Choice& choice, const Layout& layout) {
      try {
        Cpu device(input_);
        Tensor written = device.allocate(layout, dtype_code(input_));
        void* bias = bias_ ? readable(*bias_) : nullptr;
        if (bias_grad) {
          *bias_grad = device.allocate({{out_channels()}, {1}}, dtype_code(input_));
          bias = (*bias_grad)->mutable_data_ptr();
        }
        const auto data = [&](Target which) {
          if (which == target) return written.mutable_data_ptr();
          return readable(which == Target::kW ? weight_ : which == input() ? input_ : *grad_);
        };
        choice.run({data(Target::kX), data(Target::kW), data(Target::kY), bias});
        result = written;
      } catch (const std::exception&) {
      }
    });
    return result;
  }

 private:
  // Accepts only what every CPU kernel of stock's does.
  Reason check_arguments() {
    constexpr Reason kBad = "its arguments";
    if (!input_.defined() || !weight_.defined() || (grad_ && !grad_->defined())) return kBad;
    const ScalarType dtype = dtype_of(input_);
    if (!number_of(dtype) && (grad_ || dtype != ScalarType::Long)) return "its dtype";
    for (const Tensor* other : {&weight_, bias_, grad_}) {
      if (other && dtype_code(*other) != dtype_code(input_)) return "its dtypes differ";
    }
    const auto x = input_.sizes(), w = weight_.sizes();
    const auto& [stride, padding, dilation, transposed, output_padding, groups] = geometry_;
    rank_ = static_cast<Index>(w.size()) - 2;
    if (rank_ < 1 || rank_ > 3 || x.size() != w.size()) return kBad;
    if (input_.numel() == 0 || weight_.numel() == 0) return "an empty tensor";
    for (const Indices* list : {&stride, &padding, &dilation, &output_padding}) {
      if (list->size() != 1 && std::ssize(*list) != rank_) return kBad;
      for (Index value : *list) {
        if (value < 0 || value > kMaxStockExtent) return kBad;
      }
    }
    if (groups < 1 || w[0] % groups != 0 || x[1] != (transposed ? w[0] : w[1] * groups))
      return kBad;
    output_sizes_[0] = x[0], output_sizes_[1] = transposed ? w[1] * groups : w[0];
    if (bias_ && (bias_->dim() != 1 || bias_->size(0) != out_channels())) return kBad;
    products_ = static_cast<double>(x[0]) * weight_.numel();
    double elements = static_cast<double>(x[0]) * out_channels();
    for (Index a = 0; a < rank_; ++a) {
      const Index size = x[a + 2], step = at(stride, a), gap = at(dilation, a);
      const Index both = 2 * at(padding, a), extra = at(output_padding, a);
      if (step < 1 || gap < 1 || greater(size, w[a + 2]) > kMaxStockExtent) return kBad;
      if (extra >= (transposed ? greater(step, gap) : 1)) return kBad;
      const Index reach = (w[a + 2] - 1) * gap + 1;
      const Index outputs = transposed ? (size - 1) * step + reach - both + extra
                                       : floor_div(size + both - reach, step) + 1;
      if (outputs < 1 || greater(outputs, reach) > kMaxStockExtent) return kBad;
      output_sizes_[a + 2] = outputs;
      products_ *= transposed ? size : outputs, elements *= outputs;
    }
    if (greater(input_.numel(), weight_.numel()) >= kMaxExtent || elements >= kMaxExtent / 2) {
      return kBad;
    }
    if (!grad_) return nullptr;
    const auto g = grad_->sizes();
    return std::equal(g.begin(), g.end(), output_sizes_, output_sizes_ + rank_ + 2) ? nullptr
                                                                                    : kBad;
  }

  // Everything that the chooser sees. Only the tests force it, and their calls are not kept.
  Indices key_of(Target target) const {
    Indices key;
    key.reserve(64);
    key.assign({static_cast<Index>(target), geometry_.transposed, geometry_.groups, rank_,
                dtype_code(input_), bias_stride(), cpu::is_winograd_allowed(),
                static_cast<Index>(cpu::bfloat16_units()),
                static_cast<Index>(cpu::instruction_set()), torch::stable::get_num_threads()});
    for (const Tensor* tensor : {&input_, &weight_, grad_}) {
      if (!tensor) continue;
      for (auto list : {tensor->sizes(), tensor->strides()})
        key.insert(key.end(), list.begin(), list.end());
    }
    for (Index a = 0; a < rank_; ++a) {
      key.insert(key.end(), {at(geometry_.stride, a), at(geometry_.padding, a),
                             at(geometry_.dilation, a), output_sizes_[a + 2]});
    }
    return key;
  }

  std::shared_ptr<const Planned> recall(Target target) const {
    if (forced_maker != Maker::kFaster) return plan(target, {});
    Indices key = key_of(target);
    uint64_t hash = 0;
    for (Index value : key) hash = cpu::hash_step(hash, value);
    auto& kept = planned_calls[hash % planned_calls.size()];
    if (!kept || kept->key != key) kept = plan(target, std::move(key));
    return kept;
  }

  // Null for a 1-D layer that stock sees as channels-last.
  std::shared_ptr<const Planned> plan(Target target, Indices key) const {
    ConvLayouts layouts;
    layouts[input()] = layout_of(input_);
    layouts.w = layout_of(weight_);
    if (grad_) layouts[output()] = layout_of(*grad_);
    const bool channels_last = is_seen_channels_last(layouts[input()], layouts.w);
    if (channels_last && rank_ == 1) return nullptr;
    layouts[target] = dense_layout(
        grad_ ? layouts[target].sizes : Indices(output_sizes_, output_sizes_ + rank_ + 2),
        channels_last);
    ConvArguments arguments{{}, {}, {}, geometry_.groups, Indices(rank_, 0), geometry_.transposed};
    for (Index a = 0; a < rank_; ++a) {
      arguments.stride.push_back(at(geometry_.stride, a));
      arguments.offset.push_back(at(geometry_.padding, a));
      arguments.dilation.push_back(at(geometry_.dilation, a));
    }
    const Number number = *number_of(dtype_of(input_));
    return std::make_shared<const Planned>(
        std::move(key), plan_conv(target, number, layouts, arguments, bias_stride()),
        layouts[target], channels_last);
  }

  Index bias_stride() const { return bias_ ? bias_->stride(0) : 1; }

  // Stock makes a 1-D layer's input contiguous first, which leaves its axes of size 1 as they are.
  bool is_seen_channels_last(const Layout& input, const Layout& weight) const {
    if (rank_ > 1) return is_channels_last(input) || is_channels_last(weight);
    return is_channels_last(as_2d(weight)) ||
           (input_.is_contiguous() && is_channels_last(as_2d(input)));
  }

  // oneDNN keeps a channels-last layout, and so do stock's own kernels for 2-D layers with one
  // group, but for NNPACK's, and for the gradient of a weight that has both layouts at once.
  // Whether oneDNN runs depends on settings that only Python can read.
  bool stays_channels_last(Target target, const Layout& layout) const {
    constexpr Index kNnpackBatch = 16;
    const bool has_both =
        target == Target::kW && has_strides_of(layout, dense_layout(layout.sizes, false));
    if (rank_ == 2 && geometry_.groups == 1 && !has_both &&
        (output_sizes_[0] < kNnpackBatch || dtype_of(input_) != ScalarType::Float)) {
      return true;
    }
    const auto& [stride, padding, dilation, transposed, output_padding, groups] = geometry_;
    StableIValue stack[] = {from(input_),   from(weight_),    from(stride),         from(padding),
                            from(dilation), from(transposed), from(output_padding), from(groups)};
    stock::call_python("uses_onednn", stack, 0);
    return to<bool>(stack[0]);
  }

  const Tensor* grad_;
  const Tensor &input_, &weight_;
  const Tensor* bias_;
  const stock::Geometry& geometry_;
  Index rank_ = 0, output_sizes_[5] = {};
  double products_ = 0;

 public:
  // Not null for a call that stock may refuse.
  const Reason doubt;
};

stock::Geometry take_geometry(StableIValue* stack) {
  return {to<Indices>(stack[0]), to<Indices>(stack[1]), to<Indices>(stack[2]),
          to<bool>(stack[3]),    to<Indices>(stack[4]), to<int64_t>(stack[5])};
}

void convolution(StableIValue* stack, uint64_t, uint64_t) {
  const bool enabled = enter();
  const Tensor input = to<Tensor>(stack[0]), weight = to<Tensor>(stack[1]);
  const auto bias = to<std::optional<Tensor>>(stack[2]);
  const stock::Geometry g = take_geometry(stack + 3);
  const Call call(nullptr, input, weight, bias, g);
  std::optional<Tensor> output;
  if (enabled) output = call.compute(call.output());
  if (!output && !call.doubt) output = stock::convolution(input, weight, bias, g);
  if (output) return void(stack[0] = from(*output));
  stock::call_with_errors("convolution", stack, 1, input, weight, bias, g.stride, g.padding,
                          g.dilation, g.transposed, g.output_padding, g.groups);
}

// The input's gradient and the weight's are judged apart, and stock computes what is left.
void convolution_backward(StableIValue* stack, uint64_t, uint64_t) {
  const bool enabled = enter();
  const Tensor grad = to<Tensor>(stack[0]), input = to<Tensor>(stack[1]);
  const Tensor weight = to<Tensor>(stack[2]);
  const auto bias_sizes = to<std::optional<Indices>>(stack[3]);
  const stock::Geometry g = take_geometry(stack + 4);
  const auto wanted = to<std::vector<bool>>(stack[10]);
  const Call call(&grad, input, weight, std::nullopt, g);
  if (!call.doubt && wanted.size() == 3) {
    std::optional<Tensor> ours[3];
    if (enabled && wanted[0]) ours[0] = call.compute(call.input());
    if (enabled && wanted[1]) ours[1] = call.compute(Target::kW, wanted[2] ? &ours[2] : nullptr);
    if (!ours[1]) ours[2].reset();
    stock::Mask left;
    for (int r = 0; r < 3; ++r) left[r] = wanted[r] && !ours[r];
    // A `Tensor` starts out undefined.
    const auto rest = left == stock::Mask{} && (ours[0] || ours[1])
                          ? std::optional(stock::Gradients{})
                          : stock::convolution_backward(grad, input, weight, bias_sizes, g, left);
    if (rest) {
      for (int r = 0; r < 3; ++r) stack[r] = from(ours[r] ? *ours[r] : (*rest)[r]);
      return;
    }
  }
  stock::call_with_errors("convolution_backward", stack, 3, grad, input, weight, bias_sizes,
                          g.stride, g.padding, g.dilation, g.transposed, g.output_padding, g.groups,
                          Indices(wanted.begin(), wanted.end()));
}

// With `grad`, for the gradient of the input or, if `of_weight`, of the weight.
Indices verdict(const std::optional<Tensor>& grad, const Tensor& input, const Tensor& weight,
                const std::optional<Tensor>& bias, const Indices& stride, const Indices& padding,
                const Indices& dilation, bool transposed, const Indices& output_padding,
                int64_t groups, bool of_weight) {
  const stock::Geometry geometry{stride, padding, dilation, transposed, output_padding, groups};
  const Call call(grad ? &*grad : nullptr, input, weight, bias, geometry);
  const Target target = !grad ? call.output() : of_weight ? Target::kW : call.input();
  std::string_view algorithm;
  const Reason reason = call.decide(target, [&](const cpu::Choice& choice, const Layout&) {
    algorithm = cpu::algorithm_names()[choice.algorithm()];
  });
  return verdict_text(reason, algorithm);
}

}  // namespace

void forget_plans() { planned_calls = {}; }

void register_convolutions(Library& library) {
  library.impl("convolution", &platform::for_torch<convolution>);
  library.impl("convolution_backward", &platform::for_torch<convolution_backward>);
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("convolution_verdict", TORCH_BOX(&verdict));
  library.impl("is_tracing", TORCH_BOX(&answer<false>));
}

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, Tracer, library) {
  library.impl("is_tracing", TORCH_BOX(&answer<true>));
}

}  // namespace tpe::enable
