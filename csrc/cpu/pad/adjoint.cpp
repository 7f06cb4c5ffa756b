// A tile is cut into boxes in which every element has the same pattern of images. A box with one
// image is a copy, and the others are sums.
#include "cpu/pad/adjoint_planes.h"
#include "cpu/pad/pad.h"
#include "cpu/pad/tiles.h"

namespace tpe::cpu {
namespace {

constexpr Index kTileBytes = 32 << 10;
constexpr Index kTermsAtOnce = 64;

// Plain indices whose images are those of `begin`, moved along with them or mirrored.
struct Interval {
  Index begin, end;
  Images images;

  Index terms() const { return images.upright.count + images.mirrored.count; }
};

bool continues(const Progression& from, Index shift, const Progression& to) {
  return from.count == to.count && (from.count == 0 || from.first + shift == to.first);
}

// The images change their pattern only at the window's ends and where the padded axis ends.
std::vector<Interval> intervals_of(const PadAxis& axis) {
  Indices cuts{0, axis.plain_size};
  if (axis.padded_size > 0) {
    for (Index i : {axis.first, axis.first + axis.window - 1, axis.run(0).first,
                    axis.run(axis.padded_size - 1).first}) {
      if (i >= 0) cuts.insert(cuts.end(), {i, i + 1});
    }
  }
  std::sort(cuts.begin(), cuts.end());
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());

  std::vector<Interval> intervals;
  for (size_t i = 0; i + 1 < cuts.size(); ++i) {
    const Images images = axis.images(cuts[i]);
    if (!intervals.empty()) {
      Interval& last = intervals.back();
      if (continues(last.images.upright, cuts[i] - last.begin, images.upright) &&
          continues(last.images.mirrored, last.begin - cuts[i], images.mirrored)) {
        last.end = cuts[i + 1];
        continue;
      }
    }
    intervals.push_back({cuts[i], cuts[i + 1], images});
  }
  return intervals;
}

struct Partition {
  Partition(const PadPlan& plan, Index element_size) {
    for (int a = 0; a < plan.rank; ++a) intervals[a] = intervals_of(plan.axes[a]);
    if (holds_whole(plan, plan.rank - 1, &PadAxis::plain_size, element_size, kTileBytes)) {
      join_last_axis(plan);
    }
  }

  // Makes the last axis one interval with a list of edges, where the kernel can take it so.
  void join_last_axis(const PadPlan& plan) {
    const PadAxis& axis = plan.axes[plan.rank - 1];
    const Index after = axis.padded_size - axis.plain_size - axis.before;
    if (axis.padded_stride != 1 || axis.window < axis.plain_size || axis.before < 0 || after < 0 ||
        2 * (axis.before + after) > kMaxEdges) {
      return;
    }
    double terms = 1;
    for (int a = 0; a < plan.rank - 1; ++a) {
      Index most = 0;
      for (const Interval& interval : intervals[a]) most = greater(most, interval.terms());
      terms *= most;
    }
    if (terms > kTermsAtOnce) return;

    for (const Interval& interval : intervals[plan.rank - 1]) {
      for (Index i = interval.begin; interval.terms() > 1 && i < interval.end; ++i) {
        const Images images = axis.images(i);
        for (const Progression& some : {images.upright, images.mirrored}) {
          for (Index j = 0; j < some.count; ++j) {
            edges.push_back({i, some.first + j * some.step - axis.before});
          }
        }
      }
    }
    intervals[plan.rank - 1] = {{0, axis.plain_size, {{axis.before, 1, 1}, {0, 1, 0}}}};
  }

  std::vector<Interval> intervals[kMaxPadAxes];
  std::vector<Edge> edges;
};

class TileFolder {
 public:
  TileFolder(const PadPlan& plan, const Partition& partition, Number number, const void* padded,
             void* plain)
      : plan_(plan),
        partition_(partition),
        size_(size_of(number)),
        sum_terms_(dtype_kernels(number).sum_boxes),
        padded_(static_cast<const char*>(padded)),
        plain_(static_cast<char*>(plain)) {}

  void operator()(const PadTile& tile) { split(tile, 0, partition_.edges.empty()); }

 private:
  // Visits the tile's boxes. `copied` is whether the intervals so far have one image each.
  void split(const PadTile& tile, int a, bool copied) {
    if (a == plan_.rank) return copied ? copy_box() : sum_box();
    for (const Interval& interval : partition_.intervals[a]) {
      Interval& part = box_[a];
      part = interval;
      part.begin = greater(interval.begin, tile.begin[a]);
      part.end = lesser(interval.end, tile.end[a]);
      if (part.begin >= part.end) continue;
      part.images.upright.first += part.begin - interval.begin;
      part.images.mirrored.first -= part.begin - interval.begin;
      split(tile, a + 1, copied && interval.terms() == 1 && interval.images.upright.count == 1);
    }
  }

  void copy_box() {
    Loop loops[kMaxPadAxes];
    Index to = 0, from = 0;
    for (int a = 0; a < plan_.rank; ++a) {
      const PadAxis& axis = plan_.axes[a];
      loops[a] = {length(a), axis.plain_stride * size_, axis.padded_stride * size_};
      to += box_[a].begin * loops[a].to;
      from += box_[a].images.upright.first * loops[a].from;
    }
    move_box(plain_ + to, padded_ + from, false, size_, loops, plan_.rank);
  }

  Index length(int a) const { return a < 0 ? 1 : box_[a].end - box_[a].begin; }

  // The kernel's two loops take the longest axes; a contiguous one can use vectors.
  void sum_box() {
    const int last = plan_.rank - 1;
    const std::vector<Edge>& edges = partition_.edges;
    const bool contiguous =
        !edges.empty() || (length(last) >= 4 && plan_.axes[last].padded_stride == 1);
    inner_ = contiguous ? last : -1;
    outer_ = -1;
    for (int a = last - contiguous; a >= 0; --a) {
      if (!contiguous && length(a) > length(inner_)) {
        outer_ = std::exchange(inner_, a);
      } else if (length(a) > length(outer_)) {
        outer_ = a;
      }
    }
    const auto loop = [&](int a) {
      return Loop{length(a), a < 0 ? 0 : plan_.axes[a].plain_stride, 0};
    };
    job_ = {nullptr,
            padded_,
            terms_,
            0,
            loop(inner_),
            loop(outer_),
            nullptr,
            true,
            false,
            edges.data(),
            static_cast<Index>(edges.size())};
    sum_slices(0, 0);
  }

  // Steps through the axes that the kernel does not loop over.
  void sum_slices(int a, Index to) {
    if (a == plan_.rank) {
      job_.to = plain_ + to * size_;
      job_.first = true;
      job_.count = 0;
      add_terms(0, {0, 0, 0});
      return flush(true);
    }
    const Index steps = a == inner_ || a == outer_ ? 1 : length(a);
    for (slice_[a] = 0; slice_[a] < steps; ++slice_[a]) {
      sum_slices(a + 1, to + (box_[a].begin + slice_[a]) * plan_.axes[a].plain_stride);
    }
  }

  void add_terms(int a, Addend term) {
    if (a == plan_.rank) {
      if (job_.count == kTermsAtOnce) flush(false);
      terms_[job_.count++] = term;
      return;
    }
    const Index stride = plan_.axes[a].padded_stride;
    for (const Index sign : {1, -1}) {
      const Progression& images = sign > 0 ? box_[a].images.upright : box_[a].images.mirrored;
      for (Index i = 0; i < images.count; ++i) {
        add_terms(
            a + 1,
            {term.offset + (images.first + i * images.step + sign * slice_[a]) * stride,
             a == inner_ ? sign * stride : term.inner, a == outer_ ? sign * stride : term.outer});
      }
    }
  }

  void flush(bool last) {
    if (!last) carry_.resize(job_.inner.count * job_.outer.count);
    job_.carry = carry_.data();
    job_.last = last;
    sum_terms_(job_);
    job_.first = false;
    job_.count = 0;
  }

  const PadPlan& plan_;
  const Partition& partition_;
  const Index size_;
  void (*sum_terms_)(const BoxSum&);
  const char* padded_;
  char* plain_;

  Interval box_[kMaxPadAxes];
  Index slice_[kMaxPadAxes];
  int inner_, outer_;
  Addend terms_[kTermsAtOnce];
  BoxSum job_;
  std::vector<double> carry_;
};

}  // namespace

void pad_adjoint(const PadPlan& plan, Number number, const void* padded, void* plain) {
  if (has_small_planes(plan, number))
    return pad_adjoint_of_small_planes(plan, number, padded, plain);
  const Partition partition(plan, size_of(number));
  // A tile of short rows is visited once for each row, so it has to stay in the first-level cache.
  const Index row_bytes = plan.axes[plan.rank - 1].plain_size * size_of(number);
  const Index tile_bytes = row_bytes <= kCacheLine ? kTileBytes / 2 : kTileBytes;
  for_each_tile(plan, &PadAxis::plain_size, size_of(number), tile_bytes,
                [&] { return TileFolder(plan, partition, number, padded, plain); });
}

}  // namespace tpe::cpu
