// Adds to a weight gradient the terms that have an infinity or a NaN as a factor.
//
// Such a term is never finite, and a sum that has become NaN stays so. Each element therefore
// visits only the weights that are not NaN yet, and after a few elements a channel has none left.
#include <cmath>

#include "cpu/conv/finite.h"
#include "cpu/conv/live_terms.h"
#include "cpu/conv/machine.h"
#include "cpu/conv/stage.h"

namespace tpe::cpu {
namespace {

using machine::bias::kChannels;
using machine::bias::kPositions;

// One channel of x or of y. The "others" are the other tensor's channels in its group.
template <class S>
class Channel {
 public:
  Channel(const ConvPlan& plan, const ConvData& data, bool of_x, Index channel, char* has_term)
      : plan_(plan),
        first_weight_(static_cast<S*>(data.w)),
        has_term_(has_term),
        of_x_(of_x),
        others_(of_x ? plan.y_channels : plan.x_channels),
        other_stride_(of_x ? plan.y_channel_stride : plan.x_channel_stride),
        w_stride_(of_x ? plan.w_y_stride : plan.w_x_stride),
        open_taps_(plan.total(&ConvAxis::kernel)) {
    const Index group = channel / (of_x ? plan.x_channels : plan.y_channels);
    other_ = static_cast<const S*>(of_x ? data.y : data.x) + group * others_ * other_stride_;
    w_ = static_cast<S*>(data.w) +
         (of_x ? channel * plan.w_x_stride
               : group * others_ * plan.w_x_stride + channel % plan.y_channels * plan.w_y_stride);
  }

  bool is_open() const { return open_taps_ > 0; }

  // `plane` holds this channel's values in `box`.
  void add_plane(const Sum<S>* plane, const Box& box) {
    const Index count = static_cast<Index>(volume(plan_.rank, box.size));
    if (!is_open() || all_finite(plane, count)) return;
    if (taps_.empty()) taps_.resize(open_taps_);
    for (Index i = 0; i < count && is_open(); ++i) {
      if (std::isfinite(plane[i])) continue;
      for (Index a = plan_.rank - 1, rest = i; a >= 0; rest /= box.size[a--]) {
        terms_[a] = terms_of(of_x_ ? Target::kX : Target::kY, plan_.axes[a],
                             box.begin[a] + rest % box.size[a]);
      }
      add_terms(plane[i], 0, 0, 0, 0);
    }
  }

 private:
  struct Tap {
    bool is_met = false;
    Indices open;  // The others whose weight is not NaN.
  };

  void add_terms(Sum<S> value, int a, Index tap, Index w, Index other) {
    if (a == plan_.rank) return add_tap(value, taps_[tap], w_ + w, other_ + other);
    const ConvAxis& axis = plan_.axes[a];
    const Terms& terms = terms_[a];
    for (Index t = 0; t < terms.count; ++t) {
      const Index k = terms.k + t * terms.k_step;
      const Index at =
          of_x_ ? axis.y_source(terms.o + t * terms.o_step) * axis.y_stride
                : source_of(axis.mode, axis.x_size, terms.i + t * terms.i_step) * axis.x_stride;
      add_terms(value, a + 1, tap * axis.kernel + k, w + k * axis.w_stride, other + at);
    }
  }

  void add_tap(Sum<S> value, Tap& tap, S* w, const S* other) {
    const auto closes = [&](Index c) {
      const Sum<S> term = std::isnan(value) ? value : value * widen(other[c * other_stride_]);
      // The first such term replaces the finite ones, whose sum a half type may have rounded up.
      const bool adds = std::exchange(has_term_[w - first_weight_ + c * w_stride_], true);
      const Sum<S> sum = adds ? widen(w[c * w_stride_]) + term : term;
      w[c * w_stride_] = narrow<S>(sum);
      return std::isnan(sum);
    };
    if (!std::exchange(tap.is_met, true)) {
      for (Index c = 0; c < others_; ++c) {
        if (!closes(c)) tap.open.push_back(c);
      }
    } else if (tap.open.empty()) {
      return;
    } else {
      tap.open.erase(std::remove_if(tap.open.begin(), tap.open.end(), closes), tap.open.end());
    }
    open_taps_ -= tap.open.empty();
  }

  const ConvPlan& plan_;
  const S* const first_weight_;
  char* const has_term_;  // For each element of the weight, which is dense.
  const bool of_x_;
  const Index others_, other_stride_, w_stride_;
  Index open_taps_;
  const S* other_;
  S* w_;
  std::vector<Tap> taps_;
  Terms terms_[kMaxConvAxes];
};

// Boxes that hold the positions that a tap meets. With a mode, a long dilation leaves wide gaps.
std::vector<Box> reached_boxes(const ConvPlan& plan, bool of_x) {
  std::vector<Box> boxes{Box{}}, grown;
  for (int a = 0; a < plan.rank; ++a, boxes.swap(grown)) {
    std::vector<std::pair<Index, Index>> ranges;
    for (Index k = 0; k < plan.axes[a].kernel; ++k) {
      const Terms terms = terms_of(Target::kW, plan.axes[a], k);
      const Index first = of_x ? terms.i : terms.o, step = of_x ? 1 : terms.o_step;
      if (terms.count > 0) ranges.push_back({first, first + (terms.count - 1) * step + 1});
    }
    std::sort(ranges.begin(), ranges.end());
    grown.clear();
    for (auto range = ranges.begin(); range != ranges.end();) {
      auto [first, end] = *range;
      for (; range != ranges.end() && range->first <= end; ++range)
        end = greater(end, range->second);
      for (Box box : boxes) {
        box.begin[a] = first, box.size[a] = end - first;
        grown.push_back(box);
      }
    }
  }
  return boxes;
}

template <class S>
void scan(const TensorView& view, const void* tensor, const Box& whole, Index first,
          std::vector<Channel<S>>& channels) {
  Extents unit;
  unit.fill(1);
  Tiling tiling(view.rank, whole.size, {}, unit);
  tiling.fit(kPositions);
  const Scratch<Sum<S>> tile(tile_layout(true, view.rank, tiling.size(), kChannels).size);
  const auto is_open = [](const Channel<S>& channel) { return channel.is_open(); };
  for (Index index = 0; index < tiling.count(); ++index) {
    if (std::none_of(channels.begin(), channels.end(), is_open)) return;
    Box box = tiling.box(index);
    for (int a = 0; a < view.rank; ++a) box.begin[a] += whole.begin[a];
    const TileLayout layout = tile_layout(true, view.rank, box.size, kChannels);
    TileMap map(view, layout);
    map.move_to(box);
    map.read(tensor, first, channels.size(), tile.get());
    for (size_t c = 0; c < channels.size(); ++c)
      channels[c].add_plane(tile.get() + c * layout.plane, box);
  }
}

template <class S>
void add_tensor(const ConvPlan& plan, const ConvData& data, bool of_x, char* has_term) {
  const TensorView view = of_x ? x_view(plan) : y_view(plan);
  const std::vector<Box> boxes = reached_boxes(plan, of_x);
  const Index count = plan.groups * (of_x ? plan.x_channels : plan.y_channels);
  const Index threads = threads_for(1.0 * count * plan.total(&ConvAxis::x_size));
  parallel(ceil_div(count, kChannels), threads, [&](Index begin, Index end) {
    for (Index first = begin * kChannels; first < end * kChannels; first += kChannels) {
      std::vector<Channel<S>> channels;
      for (Index c = first; c < lesser(first + kChannels, count); ++c)
        channels.emplace_back(plan, data, of_x, c, has_term);
      for (const Box& box : boxes) scan(view, of_x ? data.x : data.y, box, first, channels);
    }
  });
}

}  // namespace

void add_non_finite_terms(const ConvPlan& plan, const ConvData& data) {
  std::vector<char> has_term(plan.groups * plan.x_channels * plan.y_channels *
                             plan.total(&ConvAxis::kernel));
  with_number(plan.number, [&](auto zero) {
    for (bool of_x : {true, false}) add_tensor<decltype(zero)>(plan, data, of_x, has_term.data());
  });
}

}  // namespace tpe::cpu
