#include "cpu/conv/winograd/exact.h"

#include <bit>

#include "cpu/conv/weights.h"

namespace tpe::cpu::winograd {
namespace {

// The span of the bits that some values have.
class BinaryGrid {
 public:
  static constexpr Index kEnough = 4096;

  // Whether they are whole numbers, or fixed-point ones of up to 16 bits. Those that were rounded
  // to a half type are not: the small ones among a few hundred have finer bits than that.
  bool holds_with(double value) {
    add(value);
    return lowest_ >= 0 || highest_ - lowest_ < 16;
  }

  void add(double value) {
    if (value == 0 || !std::isfinite(value)) return;
    const uint64_t bits = std::bit_cast<uint64_t>(value);
    const int highest = static_cast<int>(bits >> 52 & 0x7ff) - 1023;
    const int lowest = highest - 52 + std::countr_zero(bits | uint64_t{1} << 52);
    finest_ = lowest < lowest_ ? 1 : finest_ + (lowest == lowest_);
    highest_ = std::max(highest_, highest), lowest_ = std::min(lowest_, lowest), ++count_;
  }

  // The same question for one filter, which may be too small to have small values. But half of all
  // fixed-point values have the finest bit, and few of a half type do.
  bool suits_filter() const { return lowest_ >= 0 || (is_narrow() && 4 * finest_ >= kFew); }
  bool may_come_to_suit() const { return suits_filter() || (is_narrow() && count_ < kFew); }

 private:
  static constexpr Index kFew = 64;

  bool is_narrow() const { return highest_ - lowest_ < 22; }

  int highest_ = -2048, lowest_ = 2048;
  Index count_ = 0, finest_ = 0;
};

// Whether values are multiples of any one step, as after quantising to 8 bits with a scale. This is
// Euclid's algorithm, with room for the values' own rounding.
bool has_common_step(const std::vector<double>& magnitudes) {
  constexpr double kLevels = 512;
  if (magnitudes.empty()) return false;
  const double top = *std::max_element(magnitudes.begin(), magnitudes.end());
  const double slack = top / kLevels / 16;
  double step = top;
  for (double rest : magnitudes) {
    for (rest = std::abs(std::remainder(rest, step)); rest > slack;) {
      rest = std::abs(std::remainder(std::exchange(step, rest), rest));
    }
    if (!(step * kLevels >= top)) return false;
    step = top / std::round(top / step);
  }
  return true;
}

template <class S>
class Weight {
 public:
  Weight(const ConvPlan& plan, const S* values)
      : plan_(plan), values_(values), taps_(tap_offsets(plan)) {}

  bool needs_exact_sums() const {
    return has_exact_filter() || is_fixed_point() || is_quantised(true) || is_quantised(false);
  }

 private:
  // Fewer weights than this can have a common step by chance.
  static constexpr Index kTelling = 32;

  double at(Index in, Index out, Index tap) const {
    return widen(values_[in * plan_.w_x_stride + out * plan_.w_y_stride + taps_[tap]]);
  }

  // One of all zeros is exact anyway.
  bool has_exact_filter() const {
    const bool to_y = plan_.target == Target::kY;
    const Index taps = taps_.size(), sources = to_y ? plan_.x_channels : plan_.y_channels;
    const Index each = to_y ? plan_.y_channels : plan_.x_channels;
    const bool signs_tell = !has_tiny_filters(plan_);
    Indices last_seen(taps, -1);
    for (Index result = 0; result < plan_.groups * each; ++result) {
      bool positive = false, negative = false, varied = false, off_grid = false;
      BinaryGrid grid;
      for (Index source = 0, unseen = taps; source < sources && !(varied && off_grid); ++source) {
        const Index in = to_y ? result / each * sources + source : result;
        for (Index tap = 0; tap < taps; ++tap) {
          const double value = at(in, to_y ? result % each : source, tap);
          if (value == 0) continue;
          positive |= value > 0, negative |= value < 0;
          unseen -= std::exchange(last_seen[tap], result) != result;
          if (!off_grid) grid.add(value), off_grid = !grid.may_come_to_suit();
        }
        varied = (!signs_tell || (positive && negative)) && unseen == 0;
      }
      if ((positive || negative) && (!varied || (!off_grid && grid.suits_filter()))) return true;
    }
    return false;
  }

  bool is_fixed_point() const {
    BinaryGrid grid;
    const Index pairs = plan_.groups * plan_.x_channels * plan_.y_channels;
    for (Index pair = 0, seen = 0; pair < pairs && seen < BinaryGrid::kEnough; ++pair) {
      for (size_t tap = 0; tap < taps_.size(); ++tap) {
        const double value = at(pair / plan_.y_channels, pair % plan_.y_channels, tap);
        if (!grid.holds_with(value)) return false;
        seen += value != 0;
      }
    }
    return true;
  }

  // Each channel may have a scale of its own, so this looks within one: the first that is not zero.
  bool is_quantised(bool of_in) const {
    const Index ins = plan_.groups * plan_.x_channels, outs = plan_.y_channels;
    std::vector<double> magnitudes;
    for (Index own = 0; own < (of_in ? ins : outs) && magnitudes.empty(); ++own) {
      for (Index other = 0; other < (of_in ? outs : ins) && magnitudes.size() < kTelling; ++other) {
        for (size_t tap = 0; tap < taps_.size(); ++tap) {
          const double value = of_in ? at(own, other, tap) : at(other, own, tap);
          if (value != 0 && std::isfinite(value)) magnitudes.push_back(std::abs(value));
        }
      }
    }
    return magnitudes.size() >= kTelling && has_common_step(magnitudes);
  }

  const ConvPlan& plan_;
  const S* const values_;
  const Indices taps_;
};

template <class S>
bool is_on_grid(const S* tensor, Index channels, Index stride,
                const std::vector<TermSample::Term>& terms, Index TermSample::Term::* place) {
  BinaryGrid grid;
  for (Index c = 0, seen = 0; c < channels && seen < BinaryGrid::kEnough; ++c) {
    for (const TermSample::Term& term : terms) {
      const double value = widen(tensor[c * stride + term.*place]);
      if (!grid.holds_with(value)) return false;
      seen += value != 0;
    }
  }
  return true;
}

}  // namespace

bool weight_needs_exact_sums(const ConvPlan& plan, const void* weight) {
  bool needs = false;
  with_number(plan.number, [&](auto zero) {
    needs = Weight(plan, static_cast<const decltype(zero)*>(weight)).needs_exact_sums();
  });
  return needs;
}

bool gradient_needs_exact_sums(const ConvPlan& plan, const ConvData& data,
                               const TermSample& sample) {
  using Term = TermSample::Term;
  const auto& terms = sample.terms(plan.total(&ConvAxis::kernel) / 2, TermSample::kFirst);
  bool needs = false;
  with_number(plan.number, [&](auto zero) {
    using S = decltype(zero);
    needs = is_on_grid(static_cast<const S*>(data.x), plan.groups * plan.x_channels,
                       plan.x_channel_stride, terms, &Term::x) &&
            is_on_grid(static_cast<const S*>(data.y), plan.groups * plan.y_channels,
                       plan.y_channel_stride, terms, &Term::y);
  });
  return needs;
}

}  // namespace tpe::cpu::winograd
