// Winograd towards x or y. A task is one box of tiles and one block of result channels. A thread's
// consecutive tasks share the transformed source.
#include <atomic>

#include "cpu/conv/bias.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/finite.h"
#include "cpu/conv/winograd/direct_sums.h"
#include "cpu/conv/winograd/exact.h"
#include "cpu/conv/winograd/windows.h"

namespace tpe::cpu::winograd {
namespace {

// What all threads read.
template <class T>
struct Job {
  const ConvPlan& plan;
  const Blocking& blocking;
  const Tiling& tiling;
  const Filters& filters;
  const ConvData& data;
  const T* packed;  // Null where each thread transforms the blocks as it needs them.
  std::vector<T> bias;
  std::vector<uint64_t> live;
  mutable std::atomic<bool> finite{true};
};

template <class T>
class Worker {
 public:
  explicit Worker(const Job<T>& job)
      : job_(job),
        blocking_(job.blocking),
        shape_(blocking_.shape),
        kernels_(math_kernels<T>()),
        source_(shape_, true, job.tiling.size(), shape_.source_channels),
        layout_(staged_layout(shape_.rank, shape_.result_box({{}, job.tiling.size()}).size,
                              shape_.result_phases, blocking_.result_block)),
        result_(shape_.result, layout_),
        product_row_(padded_row(shape_.result_phases * blocking_.result_block)),
        product_step_(
            odd_lines(static_cast<Index>(volume(shape_.rank, job.tiling.size())) * product_row_)),
        products_(shape_.points * product_step_),
        result_tile_(layout_.size),
        own_block_(job.packed ? 0 : job.filters.block_step()),
        taps_(job.packed ? 0 : Filters::kRows * job.filters.row()),
        windows_(job.plan, shape_, source_.staged(), layout_) {}

  // Once a task has failed, the whole call will be made in another way, so the others are left.
  void operator()(Index begin, Index end) {
    for (Index task = begin; task < end && job_.finite; ++task) {
      if (!run(task)) job_.finite = false;
    }
  }

 private:
  bool run(Index task) {
    const Index per_box = job_.plan.groups * blocking_.result_blocks;
    const Index first_block = task % per_box * blocking_.source_blocks;
    const Block block(blocking_, first_block);
    if (box_ != task / per_box) move_to(task / per_box);
    if (std::exchange(group_, block.group) != block.group) read();
    for (Index i = 0; i < blocking_.source_blocks; ++i) multiply(first_block + i);
    return store(block);
  }

  void move_to(Index index) {
    box_ = index, group_ = -1;
    const Box box = job_.tiling.box(index);
    source_.move_to(box);
    result_.move_to(shape_.result_box(box));
    if (std::exchange(size_, box.size) == box.size) return;
    shape_.list_corners(size_, layout_.pitch, all_corners_);
    list_offsets(shape_.rank, size_, source_.pitch(), all_rows_);
    list_ranges();
  }

  void read() {
    const void* const tensor = shape_.to_y ? job_.data.x : job_.data.y;
    const Index channels = shape_.source_channels, first = group_ * channels;
    windows_.start(size_);
    source_.read(tensor, first, channels,
                 [&](T* tile, Index, Index count) { windows_.note(tile, count); });
    if (!windows_.is_finite()) {
      source_.read(tensor, first, channels,
                   [&](T* tile, Index, Index count) { windows_.clean(tile, count); });
    }
    rows_ = all_rows_, corners_ = all_corners_;
    if (!(mends_ = windows_.judge(result_.filled()))) return;
    windows_.drop_empty_tiles(rows_), windows_.drop_empty_tiles(corners_);
    if (!windows_.has_redone()) return;
    if (!direct_) direct_.emplace(job_.plan, blocking_, job_.filters, job_.tiling.size());
    direct_->read(tensor, job_.tiling.box(box_), first);
  }

  // For each point and phase of the result, the filters that are not zero there.
  void list_ranges() {
    const Indices groups = shape_.group_offsets(source_.pitch());
    const Index each = shape_.filters() / shape_.result_phases;
    ranges_.clear();
    starts_.assign(1, 0);
    for (Index point = 0; point < shape_.points; ++point) {
      for (Index filter = 0; filter < shape_.filters(); ++filter) {
        const Index phase = shape_.to_y ? 0 : filter / shape_.groups;
        if (job_.live[filter] >> point & 1) {
          ranges_.push_back({groups[filter % shape_.groups] + phase * source_.phase_step(),
                             filter * job_.filters.matrix_size(), depth_});
        }
        if ((filter + 1) % each == 0) starts_.push_back(ranges_.size());
      }
    }
  }

  void multiply(Index index) {
    const Block block(blocking_, index);
    const Filters& filters = job_.filters;
    const T* weights = job_.packed ? job_.packed + index * filters.block_step() : own_block_.get();
    for (Index row = 0; !job_.packed && row < block.sources; row += Filters::kRows) {
      filters.pack_rows(job_.data.w, block, row, taps_.data(), own_block_.get());
    }
    if (std::exchange(depth_, block.sources) != block.sources) {
      for (KRange& range : ranges_) range.length = depth_;
    }
    Gemm<T> gemm{};
    gemm.m = rows_.size(), gemm.rows = rows_.data(), gemm.b_step = blocking_.panel;
    gemm.c_step = product_row_, gemm.add = block.source > 0;
    // Packed weights are read in order, and fetched a point ahead. With vectors narrower than a
    // cache line the hardware keeps up by itself.
    Prefetch ahead(weights + filters.point_step(), filters.block_step() * sizeof(T),
                   ranges_.size() * tile_steps(gemm.m, block.results, depth_, job_.plan.number));
    if (job_.packed && blocking_.streams && kernels().vector_bytes == kCacheLine)
      gemm.ahead = &ahead;
    for (Index point = 0; point < shape_.points; ++point, weights += filters.point_step()) {
      gemm.a = source_.at_point(point) + block.source;
      gemm.b = weights;
      for (Index column = 0; column < block.results; column += blocking_.panel) {
        gemm.n = lesser(blocking_.panel, block.results - column);
        for (Index phase = 0; phase < shape_.result_phases; ++phase) {
          const Index* start = &starts_[point * shape_.result_phases + phase];
          gemm.ranges = ranges_.data() + start[0], gemm.count = start[1] - start[0];
          gemm.c = products_.get() + point * product_step_ + layout_.phases[phase] + column;
          if (gemm.count > 0 || !gemm.add) kernels_.gemm(gemm);
        }
        gemm.b += filters.panel_size();
      }
    }
  }

  bool store(const Block& block) {
    const Index first = block.group * shape_.result_channels + block.result;
    WinogradTiles<T> job{shape_.nested, static_cast<Index>(corners_.size()), block.results};
    job.corners = corners_.data(), job.tile_step = product_row_, job.point_step = product_step_;
    job.outer_step = shape_.outer_step(layout_.pitch);
    job.inner_step = shape_.inner_step(layout_.pitch);
    job.bias = job_.bias.data() + first;
    for (Index slot : layout_.phases) {
      job.spatial = result_tile_.get() + slot, job.points = products_.get() + slot;
      kernels_.winograd(shape_.scheme, Transform::kAt, job);
    }
    if (mends_ && !mend(block, job.bias)) return false;
    void* tensor = shape_.to_y ? job_.data.y : job_.data.x;
    return result_.write(tensor, first, block.results, result_tile_.get(), job_.data.epilogue) ||
           mends_;
  }

  // Replaces the results that the transforms cannot be trusted with. Returns false if they gave one
  // that is not finite, which only an overflow or such a weight can cause.
  bool mend(const Block& block, const T* bias) {
    T* const tile = result_tile_.get();
    for (Index corner : corners_) {
      for (Index at : windows_.results_of_tile()) {
        if (!all_finite(tile + corner + at, block.results)) return false;
      }
    }
    for (Index at : windows_.empty()) std::copy_n(bias, block.results, tile + at);
    for (Index at : windows_.with_nan()) {
      std::fill_n(tile + at, block.results, std::numeric_limits<T>::quiet_NaN());
    }
    if (windows_.has_redone()) direct_->sum(job_.data.w, block, windows_, bias, tile);
    return true;
  }

  const Job<T>& job_;
  const Blocking& blocking_;
  const Shape& shape_;
  const MathKernels<T>& kernels_;
  TransformedTiles<T> source_;
  const TileLayout layout_;
  TileMap result_;
  const Index product_row_, product_step_;
  Scratch<T> products_, result_tile_, own_block_;  // The first is [point][tile][phase][channel].
  std::vector<T> taps_;
  Windows<T> windows_;
  std::optional<DirectSums<T>> direct_;

  Index box_ = -1, group_ = -1, depth_ = 0;
  Extents size_{};
  bool mends_ = false;
  Indices all_corners_, all_rows_, corners_, rows_, starts_;  // The tiles, and those not empty.
  std::vector<KRange> ranges_;
};

Index block_count(const ConvPlan& plan, const Blocking& blocking) {
  return plan.groups * blocking.source_blocks * blocking.result_blocks;
}

template <class T>
void pack_all(const ConvPlan& plan, const Blocking& blocking, const Filters& filters,
              const void* weight, T* packed) {
  const Index count = block_count(plan, blocking);
  const Index parts = ceil_div(blocking.source_block, Filters::kRows);
  parallel_workers(count * parts, threads_for(count * filters.block_step() / 2.0), 1, [&] {
    return
        [&, taps = std::vector<T>(Filters::kRows * filters.row())](Index begin, Index end) mutable {
          for (Index task = begin; task < end; ++task) {
            const Index index = task / parts;
            filters.pack_rows(weight, Block(blocking, index), task % parts * Filters::kRows,
                              taps.data(), packed + index * filters.block_step());
          }
        };
  });
}

template <class T>
bool run(const ConvPlan& plan, const Blocking& blocking, const ConvData& data, const T* packed) {
  const Filters filters(plan, blocking);
  std::optional<Scratch<T>> shared;
  if (blocking.weights == Weights::kShared) {
    packed = shared.emplace(block_count(plan, blocking) * filters.block_step()).get();
    pack_all(plan, blocking, filters, data.w, shared->get());
  }
  const Index per_box = plan.groups * blocking.result_blocks,
              threads = threads_for(blocking.cycles);
  // A tile's place does not depend on its box, so neither do the results.
  Tiling tiling = blocking.tiling;
  blocking.weights == Weights::kOnTheFly ? tiling.spread(per_box, threads)
                                         : tiling.balance(per_box, threads);
  Job<T> job{plan,
             blocking,
             tiling,
             filters,
             data,
             packed,
             read_bias<T>(plan, data.bias),
             blocking.shape.live_points()};
  job.bias.resize(plan.groups * blocking.shape.result_channels + kRowUnit);
  parallel_workers(tiling.count() * per_box, threads, blocking.result_blocks,
                   [&] { return Worker<T>(job); });
  return job.finite;
}

}  // namespace

bool forward(const ConvPlan& plan, const Blocking& blocking, const ConvData& data,
             const void* packed) {
  if (packed ? *static_cast<const char*>(packed) : weight_needs_exact_sums(plan, data.w))
    return false;
  if (packed) packed = static_cast<const char*>(packed) + kCacheLine;
  return plan.number == Number::kFloat64
             ? run(plan, blocking, data, static_cast<const double*>(packed))
             : run(plan, blocking, data, static_cast<const float*>(packed));
}

Index packed_bytes(const ConvPlan& plan, const Blocking& blocking) {
  return kCacheLine + block_count(plan, blocking) *
                          (blocking.block_size() + blocking.shape.points * kRowUnit) *
                          sum_size(plan.number);
}

void pack(const ConvPlan& plan, const Blocking& blocking, const void* weight, void* packed) {
  std::memset(packed, weight_needs_exact_sums(plan, weight), kCacheLine);
  packed = static_cast<char*>(packed) + kCacheLine;
  const Filters filters(plan, blocking);
  plan.number == Number::kFloat64
      ? pack_all(plan, blocking, filters, weight, static_cast<double*>(packed))
      : pack_all(plan, blocking, filters, weight, static_cast<float*>(packed));
}

}  // namespace tpe::cpu::winograd
