// Winograd towards w. A task sums one block of weights over one split of the boxes, at the points,
// and transforms back once. Neither depends on the number of threads, and splits are added in
// order.
#include "cpu/conv/bias.h"
#include "cpu/conv/splits.h"
#include "cpu/conv/winograd/audit.h"
#include "cpu/conv/winograd/exact.h"
#include "cpu/conv/winograd/tiles.h"

namespace tpe::cpu::winograd {
namespace {

template <class T>
class Worker {
 public:
  Worker(const Blocking& blocking, const Filters& filters, const ConvData& data, bool cleans)
      : cleans_(cleans),
        blocking_(blocking),
        shape_(blocking.shape),
        filters_(filters),
        data_(data),
        live_(shape_.live_points()),
        y_(shape_, true, blocking.tiling.size(), blocking.source_block),
        x_(shape_, false, blocking.tiling.size(), blocking.result_block),
        sums_(filters.block_step()),
        rounding_(blocking, filters) {}

  void sum(Index split, Index index, T* taps) {
    const Block block(blocking_, index);
    const Index x_channel = block.group * shape_.result_channels + block.result;
    const Index boxes = blocking_.tiling.count(), first = split * boxes / blocking_.splits;
    // A split of one box keeps x's tiles, and so their peaks, for the next block.
    if (box_ != first || x_channel_ != x_channel) rounding_.forget(true), x_channel_ = -1;
    rounding_.forget(false);
    for (Index box = first; box < (split + 1) * boxes / blocking_.splits; ++box) {
      move_to(box);
      read(false, block.group * shape_.source_channels + block.source, block.sources);
      read(true, x_channel, block.results);
      multiply(block, box > first);
    }
    finish(block, taps);
  }

 private:
  void finish(const Block& block, T* taps) {
    std::fill_n(taps, Audit<T>::block_size(blocking_, filters_), T{});
    filters_.to_taps(block, sums_.get(), taps);
    rounding_.estimate(block, sums_.get(), taps + blocking_.source_block * filters_.row());
  }

  void read(bool of_x, Index first, Index count) {
    if (of_x && std::exchange(x_channel_, first) == first) return;
    TransformedTiles<T>& tiles = of_x ? x_ : y_;
    tiles.read(of_x ? data_.x : data_.y, first, count, [&](T* staged, Index c, Index width) {
      if (cleans_) zero_non_finite(staged, tiles.staged().size);
      rounding_.note(of_x, staged, of_x ? x_rows_ : y_rows_, c, width);
    });
  }

  void move_to(Index index) {
    if (std::exchange(box_, index) == index) return;
    x_channel_ = -1;
    const Box box = blocking_.tiling.box(index);
    y_.move_to(box);
    x_.move_to(box);
    if (std::exchange(size_, box.size) == box.size) return;
    y_.list_staged(y_rows_), x_.list_staged(x_rows_);
    groups_ = shape_.group_offsets(y_.pitch());
    // The sum runs over lines of tiles, which join where y has no halo between them.
    lines_.clear();
    const Index length = size_[shape_.rank - 1];
    for_each_index(
        shape_.rank - 1, size_.data(), y_.pitch().data(), x_.pitch().data(), 0, 0,
        [&](Index in_y, Index in_x) {
          if (!lines_.empty() && lines_.back().a + lines_.back().length * y_.row() == in_y) {
            lines_.back().length += length;
          } else {
            lines_.push_back({in_y, in_x, length});
          }
        });
  }

  void multiply(const Block& block, bool add) {
    Gemm<T> gemm{};
    gemm.m = block.sources, gemm.a_step = y_.row(), gemm.n = block.results, gemm.b_step = x_.row();
    gemm.ranges = lines_.data(), gemm.c_step = blocking_.panel, gemm.add = add;
    for (Index point = 0; point < shape_.points; ++point) {
      gemm.b = x_.at_point(point);
      for (Index filter = 0; filter < shape_.filters(); ++filter) {
        // A point that no tap of the filter has a part in only needs to be zero.
        gemm.count = live_[filter] >> point & 1 ? lines_.size() : 0;
        gemm.a = y_.at_point(point) + filter / shape_.groups * y_.phase_step() +
                 groups_[filter % shape_.groups];
        gemm.c = sums_.get() + point * filters_.point_step() + filter * filters_.matrix_size();
        if (gemm.count > 0 || !add) math_kernels<T>().gemm(gemm);
      }
    }
  }

  const bool cleans_;
  const Blocking& blocking_;
  const Shape& shape_;
  const Filters& filters_;
  const ConvData& data_;
  const std::vector<uint64_t> live_;
  TransformedTiles<T> y_, x_;
  Scratch<T> sums_;
  Rounding<T> rounding_;

  Index box_ = -1, x_channel_ = -1;
  Extents size_{};
  Indices groups_, y_rows_, x_rows_;
  std::vector<KRange> lines_;
};

template <class T>
bool run(const ConvPlan& plan, Blocking blocking, const ConvData& data) {
  const Index threads = threads_for(blocking.cycles);
  narrow_blocks(blocking, ceil_div(threads, plan.groups * blocking.splits));
  const Filters filters(plan, blocking);
  const TermSample sample(plan);
  if (gradient_needs_exact_sums(plan, data, sample)) return false;
  if (data.bias) sum_bias(plan, data);
  Audit<T> audit(plan, blocking, filters, data, sample);
  const bool finite = sum_weight_splits<T>(
      plan, data, plan.groups * blocking.source_blocks * blocking.result_blocks, blocking.splits,
      Audit<T>::block_size(blocking, filters), threads,
      [&](bool cleans) { return std::make_unique<Worker<T>>(blocking, filters, data, cleans); },
      [&](Index index, T* taps) {
        const Block block(blocking, index);
        if (!filters.write(data.w, block, taps)) return false;
        audit.check(block, taps);
        return true;
      });
  return finite && !audit.has_failed_whole() &&
         redo_channels(plan, data, audit.failed(true), audit.failed(false));
}

}  // namespace

bool weight_gradient(const ConvPlan& plan, const Blocking& blocking, const ConvData& data) {
  return plan.number == Number::kFloat64 ? run<double>(plan, blocking, data)
                                         : run<float>(plan, blocking, data);
}

}  // namespace tpe::cpu::winograd
