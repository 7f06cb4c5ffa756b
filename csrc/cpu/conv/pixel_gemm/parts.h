// Cuts a box of results into parts whose positions all have the same live taps.
#pragma once

#include "cpu/conv/live_terms.h"
#include "cpu/conv/pixel_gemm/panels.h"

namespace tpe::cpu {

// For each position, its offset in the source and in the result. For each stretch of live taps,
// its offset from there in the source, and in a slice of the weight.
struct Part {
  Indices sources, results;
  Index step;  // Between the results of a line.
  std::vector<KRange> ranges;
};

class Parts {
 public:
  Parts(const ConvPlan& plan, const Panels& panels)
      : plan_(plan), panels_(panels), to_y_(panels.to_y), channels_(panels.slice) {}

  // Towards y, the box counts steps of the stride.
  void move_to(const Box& box) {
    for (int a = 0; a < plan_.rank; ++a) cut_axis(a, box.begin[a], box.size[a]);
    count_ = 0;
    add_parts(0);
  }

  Part* begin() { return parts_.data(); }
  Part* end() { return parts_.data() + count_; }

 private:
  // `count` results of one phase on one axis, and the terms of the first.
  struct Segment {
    Index first, count;
    Terms terms;
  };

  void cut_axis(int a, Index first, Index count) {
    const ConvAxis& axis = plan_.axes[a];
    const Index step = to_y_ ? axis.stride : 1;
    const Index end = lesser((first + count) * step, axis.*target_size(plan_.target));
    std::vector<Segment>& segments = segments_[a];
    segments.clear();
    for (Index start = first * step; start < (first + 1) * step; ++start) {
      for (Index at = start; at < end; at += segments.back().count * step) {
        const Terms terms = terms_of(plan_.target, axis, at);
        if (terms.count <= 0) {
          const bool joins = at > start && segments.back().terms.count == 0;
          joins ? void(at -= segments.back().count++ * step) : segments.push_back({at, 1, {}});
          continue;
        }
        // Taps join at one end and leave at the other, so the results with these are neighbours.
        const auto is_alike = [&](Index later) {
          const Terms other = terms_of(plan_.target, axis, at + later * step);
          return other.k == terms.k && other.count == terms.count;
        };
        Index alike = 0, unlike = ceil_div(end - at, step);
        for (Index probe = unlike - 1; probe > alike; probe = (alike + unlike) / 2) {
          (is_alike(probe) ? alike : unlike) = probe;
        }
        segments.push_back({at, unlike, terms});
      }
    }
  }

  void add_parts(int a) {
    if (a == plan_.rank) return add_part();
    for (const Segment& segment : segments_[a]) {
      chosen_[a] = &segment;
      add_parts(a + 1);
    }
  }

  void add_part() {
    if (count_ == parts_.size()) parts_.emplace_back();
    Part& part = parts_[count_++];
    part.ranges.clear();
    Extents size, source_step, result_step, taps, tap_source_step, tap_step;
    Index source = 0, result = 0, tap = 0, pitch = channels_;
    for (int a = plan_.rank - 1; a >= 0; pitch *= plan_.axes[a--].kernel) {
      const ConvAxis& axis = plan_.axes[a];
      const Terms& terms = chosen_[a]->terms;
      size[a] = chosen_[a]->count, taps[a] = terms.count;
      source_step[a] = axis.x_stride, result_step[a] = axis.stride * axis.y_stride;
      if (!to_y_) std::swap(source_step[a], result_step[a]);
      source += to_y_ ? terms.i * axis.x_stride : terms.o * axis.y_stride;
      result += chosen_[a]->first * (to_y_ ? axis.y_stride : axis.x_stride);
      tap_source_step[a] = to_y_ ? terms.i_step * axis.x_stride : terms.o_step * axis.y_stride;
      tap += terms.k * pitch, tap_step[a] = terms.k_step * pitch;
    }
    for_each_index(plan_.rank, taps.data(), tap_source_step.data(), tap_step.data(), 0, tap,
                   [&](Index from, Index weight) {
                     if (panels_.channel_stride != 1) {
                       for (Index c = 0; c < channels_; ++c) {
                         part.ranges.push_back({from + c * panels_.channel_stride, weight + c, 1});
                       }
                       return;
                     }
                     KRange* last = part.ranges.empty() ? nullptr : &part.ranges.back();
                     if (last && channels_ == panels_.sources && last->a + last->length == from &&
                         last->b + last->length == weight) {
                       last->length += channels_;
                     } else {
                       part.ranges.push_back({from, weight, channels_});
                     }
                   });
    for (KRange& range : part.ranges) range.b *= panels_.width;

    const int last = plan_.rank - 1;
    part.sources.resize(static_cast<size_t>(volume(plan_.rank, size)));
    part.results.resize(part.sources.size());
    if (part.ranges.empty()) source = 0, source_step = {};
    Index *sources = part.sources.data(), *results = part.results.data();
    const Index count = size[last], from_step = source_step[last], to_step = result_step[last];
    for_each_index(last, size.data(), source_step.data(), result_step.data(), source, result,
                   [&](Index from, Index to) {
                     for (Index i = 0; i < count; ++i) *sources++ = from + i * from_step;
                     for (Index i = 0; i < count; ++i) *results++ = to + i * to_step;
                   });
    part.step = to_step;
  }

  const ConvPlan& plan_;
  const Panels& panels_;
  const bool to_y_;
  const Index channels_;
  std::vector<Segment> segments_[kMaxConvAxes];
  const Segment* chosen_[kMaxConvAxes];
  std::vector<Part> parts_;  // Only the first `count_`. The others keep their memory.
  size_t count_ = 0;
};

}  // namespace tpe::cpu
