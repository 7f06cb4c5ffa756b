#include "cpu/conv/direct.h"

#include <cmath>

#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/fusion.h"
#include "cpu/conv/live_terms.h"
#include "cpu/conv/machine.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {
namespace {

// For each channel of the results: whether a weight is not finite, and for each tap whether one is
// NaN.
struct Spoiled {
  std::vector<char> channels, nan_taps;
};

template <class S>
Spoiled find_spoiled(const ConvPlan& plan, const S* w) {
  const Indices taps = tap_offsets(plan);
  const bool to_y = plan.target == Target::kY;
  const Index channels = plan.groups * (to_y ? plan.y_channels : plan.x_channels);
  Spoiled found{std::vector<char>(channels), std::vector<char>(channels * taps.size())};
  for (Index in = 0; in < plan.groups * plan.x_channels; ++in) {
    for (Index co = 0; co < plan.y_channels; ++co) {
      const Index channel = to_y ? in / plan.x_channels * plan.y_channels + co : in;
      char* row = &found.nan_taps[channel * taps.size()];
      const S* first = w + in * plan.w_x_stride + co * plan.w_y_stride;
      for (Index tap : taps) {
        found.channels[channel] |= !std::isfinite(widen(first[tap]));
        *row++ |= std::isnan(widen(first[tap]));
      }
    }
  }
  return found;
}

template <class S>
class Direct {
 public:
  // With `spoiled`, it computes only the results that are kSpoiledByPadding.
  Direct(const ConvPlan& plan, const ConvData& data, const Spoiled* spoiled)
      : plan_(plan),
        spoiled_(spoiled),
        x_(static_cast<S*>(data.x)),
        w_(static_cast<S*>(data.w)),
        y_(static_cast<S*>(data.y)),
        bias_(static_cast<const S*>(data.bias)) {}

  // A task is all channels of one group, at one position of the target.
  void run(Index begin, Index end) {
    const auto size = target_size(plan_.target);
    const auto stride = plan_.target == Target::kY   ? &ConvAxis::y_stride
                        : plan_.target == Target::kX ? &ConvAxis::x_stride
                                                     : &ConvAxis::w_stride;
    Extents index{};
    Index group = begin, at = 0;
    for (int a = plan_.rank - 1; a >= 0; group /= plan_.axes[a--].*size) {
      index[a] = group % plan_.axes[a].*size;
      at += index[a] * plan_.axes[a].*stride;
      terms_[a] = terms_of(plan_.target, plan_.axes[a], index[a]);
    }
    for (Index task = begin; task < end; ++task) {
      if (!spoiled_ || meets_padding(index)) run_position(group, at);
      int a = plan_.rank - 1;
      for (; a >= 0; --a) {
        const ConvAxis& axis = plan_.axes[a];
        const Index next = index[a] + 1 < axis.*size ? index[a] + 1 : 0;
        at += (next - std::exchange(index[a], next)) * axis.*stride;
        terms_[a] = terms_of(plan_.target, axis, next);
        if (next > 0) break;
      }
      group += a < 0;
    }
  }

 private:
  bool meets_padding(const Extents& index) const {
    for (int a = 0; a < plan_.rank; ++a) {
      const ConvAxis& axis = plan_.axes[a];
      const Index reached = index[a] + axis.offset;
      if (plan_.target == Target::kX ? terms_[a].count < axis.kernel
                                     : reached - axis.reach() < (axis.begin - 1) * axis.stride ||
                                           reached >= axis.end * axis.stride) {
        return true;
      }
    }
    return false;
  }

  // `row` is a result's channel, followed by its taps on the axes before `a`.
  bool has_nan_term(int a, Index row) const {
    if (a == plan_.rank) return spoiled_->nan_taps[row];
    const Terms& terms = terms_[a];
    for (Index t = 0; t < terms.count; ++t) {
      if (has_nan_term(a + 1, row * plan_.axes[a].kernel + terms.k + t * terms.k_step)) return true;
    }
    return false;
  }

  void run_position(Index group, Index at) {
    const Target target = plan_.target;
    for (Index ci = 0; ci < (target == Target::kY ? 1 : plan_.x_channels); ++ci) {
      for (Index co = 0; co < (target == Target::kX ? 1 : plan_.y_channels); ++co) {
        const Index in = group * plan_.x_channels + ci, out = group * plan_.y_channels + co;
        const Index x = in * plan_.x_channel_stride, y = out * plan_.y_channel_stride;
        const Index w = in * plan_.w_x_stride + co * plan_.w_y_stride;
        S& result = (target == Target::kY ? y_ + y : target == Target::kX ? x_ + x : w_ + w)[at];
        const Index channel = target == Target::kY ? out : in;
        if (spoiled_ && (!spoiled_->channels[channel] || has_nan_term(0, channel))) continue;
        double total = sum(0, x, w, y);
        if (target != Target::kW && bias_) {
          total += widen(bias_[(target == Target::kY ? out : in) * plan_.bias_stride]);
        }
        result = narrow<S>(static_cast<Sum<S>>(total));
      }
    }
  }

  // `a` is the tensor that staging would activate.
  double product(const S* a, Index a_step, const S* b, Index b_step, Index count) const {
    const Sum<S> slope = plan_.input_slope;
    double total = 0;
    for (Index i = 0; i < count && !std::isnan(total); ++i) {
      total += double{leaky_relu(widen(a[i * a_step]), slope)} * widen(b[i * b_step]);
    }
    return total;
  }

  double sum(int a, Index x, Index w, Index y) const {
    const ConvAxis& axis = plan_.axes[a];
    const Terms& terms = terms_[a];
    double total = 0;
    // Stopping at a NaN keeps a diverged model from crawling.
    for (Index t = 0; t < terms.count && !std::isnan(total); ++t) {
      const Index i = source_of(axis.mode, axis.x_size, terms.i + t * terms.i_step);
      const Index xt = x + i * axis.x_stride, wt = w + (terms.k + t * terms.k_step) * axis.w_stride;
      const Index yt = y + axis.y_source(terms.o + t * terms.o_step) * axis.y_stride;
      if (a + 1 < plan_.rank) {
        total += sum(a + 1, xt, wt, yt);
      } else if (plan_.target == Target::kY) {
        total +=
            product(x_ + xt, plan_.x_channel_stride, w_ + wt, plan_.w_x_stride, plan_.x_channels);
      } else if (plan_.target == Target::kX) {
        total +=
            product(y_ + yt, plan_.y_channel_stride, w_ + wt, plan_.w_y_stride, plan_.y_channels);
      } else {
        total += product(x_ + xt, 0, y_ + yt, 0, 1);
      }
    }
    return total;
  }

  const ConvPlan& plan_;
  const Spoiled* const spoiled_;
  S *x_, *w_, *y_;
  const S* bias_;
  Terms terms_[kMaxConvAxes];
};

double direct_cycles(const ConvPlan& plan) {
  using namespace machine::direct;
  double pairs = plan.groups, positions = plan.groups;
  for (int a = 0; a < plan.rank; ++a) {
    const ConvAxis& axis = plan.axes[a];
    pairs *= static_cast<double>(axis.kernel) *
             lesser(axis.end - axis.begin, ceil_div(axis.y_extent, axis.stride));
    positions *= axis.*target_size(plan.target);
  }
  const double in = plan.x_channels, out = plan.y_channels;
  const double sums = plan.target == Target::kY ? out : plan.target == Target::kX ? in : in * out;
  return pairs * (kTermCycles * in * out + kTapCycles * sums) +
         positions * (kPositionCycles + kAxisCycles * plan.rank * sums);
}

}  // namespace

std::optional<Schedule> schedule_direct(const Request& request) {
  return Schedule{direct_cycles(request.plan), 0, 0, [&plan = request.plan](const ConvData& data) {
                    convolve_directly(plan, data, Results::kAll);
                    finish_target(plan, data);
                    return true;
                  }};
}

void convolve_directly(const ConvPlan& plan, const ConvData& data, Results results) {
  const Index positions = plan.total(target_size(plan.target));
  with_number(plan.number, [&](auto zero) {
    using S = decltype(zero);
    const bool all = results == Results::kAll;
    const Spoiled spoiled = all ? Spoiled{} : find_spoiled(plan, static_cast<const S*>(data.w));
    parallel(plan.groups * positions, threads_for(direct_cycles(plan)),
             [&](Index begin, Index end) {
               Direct<S>(plan, data, all ? nullptr : &spoiled).run(begin, end);
             });
  });
  if (plan.target == Target::kW && data.bias) sum_bias(plan, data);
}

}  // namespace tpe::cpu
