// `overlap_add`: a GEMM and col2im. The weight already is a matrix, of input channels by (output
// channel, tap), so nothing is packed. That suits layers whose weights outweigh their positions.
//
//   columns[i, (co, k)] = sum over ci of  x[i, ci] * w[ci, co, k]
//   y[i * stride + k * dilation - offset, co] += columns[i, (co, k)]
//
//   1. A tile of x is staged, and multiplied by one panel of the weight after another.
//   2. col2im adds each position's row of products into a tile of y, which is then stored.
//
// Towards x and w, im2col gathers the columns from a tile of y, and the product comes second.
#include <atomic>
#include <numeric>

#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/machine.h"
#include "cpu/conv/overlap_add/blocking.h"
#include "cpu/conv/splits.h"
#include "cpu/conv/weights.h"

namespace tpe::cpu {
namespace {

// What all threads read.
struct Job {
  Job(const ConvPlan& plan, const OverlapBlocking& blocking, const Tiling& tiling,
      const ConvData& data)
      : plan(plan),
        blocking(blocking),
        tiling(tiling),
        data(data),
        x(x_view(plan)),
        y(y_view(plan)),
        largest(largest_boxes(plan, tiling)),
        x_tile(tile_layout(false, plan.rank, largest.x.size, blocking.in_block)),
        y_tile(tile_layout(blocking.taps_inner, plan.rank, largest.y.size, blocking.out_block)),
        weight_taps(tap_offsets(plan)) {
    Extents kernel{}, pitch{};
    for (int a = 0; a < plan.rank; ++a) {
      kernel[a] = plan.axes[a].kernel;
      pitch[a] = y_tile.pitch[a] * plan.axes[a].dilation;
    }
    list_offsets(plan.rank, kernel, pitch, tile_taps);
  }

  Index panel_step() const { return padded_row(blocking.panel_columns); }
  // Maps a panel of the weight, of `outs` channels, to a matrix with rows `panel_step` apart. Where
  // the taps are innermost, a row's columns lie side by side as they are.
  TapMap map_taps(Index outs) const {
    return {plan.number,
            blocking.taps_inner ? Indices{0} : weight_taps,
            blocking.panel_rows,
            plan.w_x_stride,
            blocking.taps_inner ? 1 : plan.w_y_stride,
            [&, step = panel_step()](Index row, Index tap) { return row * step + tap * outs; }};
  }

  const ConvPlan& plan;
  const OverlapBlocking& blocking;
  const Tiling& tiling;
  const ConvData& data;
  const TensorView x, y;
  const OverlapBoxes largest;
  const TileLayout x_tile, y_tile;
  const Indices weight_taps;
  Indices tile_taps;  // Where each tap lands, from its input's first output.
  mutable std::atomic<bool> finite{true};
};

// Rows [row, row + rows) and columns [column, column + columns) of one block of the weight.
struct Panel {
  Index row, rows, out, column, columns;

  bool operator==(const Panel& other) const {
    return row == other.row && out == other.out && column == other.column;
  }
};

// A weight gradient's blocks are numbered by group, then by output block, then by input block.
struct WeightBlock {
  WeightBlock(const ConvPlan& plan, const OverlapBlocking& blocking, Index index) {
    const Index in_blocks = ceil_div(plan.x_channels, blocking.in_block);
    const Index out_blocks = ceil_div(plan.y_channels, blocking.out_block);
    const Index first = index % in_blocks * blocking.in_block;
    group = index / in_blocks / out_blocks, out_block = index / in_blocks % out_blocks;
    in = group * plan.x_channels + first, ins = lesser(blocking.in_block, plan.x_channels - first);
  }
  Index group, out_block, in, ins;
};

template <class T>
class Worker {
 public:
  Worker(const Job& job, const std::vector<T>& bias, bool cleans = false)
      : job_(job),
        cleans_(cleans),
        bias_(bias),
        plan_(job.plan),
        blocking_(job.blocking),
        kernels_(math_kernels<T>()),
        column_step_(padded_row(blocking_.columns())),
        panel_step_(job.panel_step()),
        x_step_(job.x_tile.pitch[plan_.rank - 1]),
        x_(job.x, job.x_tile),
        y_(job.y, job.y_tile),
        x_tile_(job.x_tile.size),
        y_tile_(job.y_tile.size),
        columns_(job.x_tile.size / x_step_ * column_step_),
        panel_(blocking_.in_place || plan_.target == Target::kW
                   ? 0
                   : blocking_.panel_rows * panel_step_) {}

  void operator()(Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      if (!(plan_.target == Target::kY ? to_y(task) : to_x(task))) job_.finite = false;
    }
  }

  // Towards w.
  void sum(Index split, Index index, T* sums) {
    const WeightBlock block(plan_, blocking_, index);
    const Index tiles = job_.tiling.count(), first = split * tiles / blocking_.splits;
    if (blocking_.splits > 1) std::fill_n(sums, blocking_.panel_rows * panel_step_, T{});
    for (Index tile = first; tile < (split + 1) * tiles / blocking_.splits; ++tile) {
      move_to(tile);
      unfold(block.group, block.out_block);
      read_x(block.in, block.ins);
      const KRange range{0, 0, positions()};
      kernels_.gemm({block.ins, width_, x_tile_.get(), nullptr, x_step_, columns_.get(),
                     column_step_, &range, 1, sums, panel_step_, tile > first});
    }
  }

 private:
  // A task is (tile, group, output block).
  bool to_y(Index task) {
    const Index blocks = ceil_div(plan_.y_channels, blocking_.out_block);
    const Index group = task / blocks % plan_.groups, in = group * plan_.x_channels;
    move_to(task / blocks / plan_.groups);
    read_x(in, plan_.x_channels);
    select_outputs(group, task % blocks);
    for (Index column = 0; column < width_; column += blocking_.panel_columns) {
      for (Index row = 0; row < plan_.x_channels; row += blocking_.panel_rows) {
        const Panel panel{in + row, lesser(blocking_.panel_rows, plan_.x_channels - row), out_,
                          column, lesser(blocking_.panel_columns, width_ - column)};
        const KRange range{row, 0, panel.rows};
        const auto [weights, step] = read_panel(panel);
        kernels_.gemm({positions(), panel.columns, x_tile_.get(), rows_.data(), 1, weights, step,
                       &range, 1, columns_.get() + column, column_step_, row > 0});
      }
    }
    start_outputs(bias_.empty() ? nullptr : &bias_[first_out_]);
    kernels_.col2im(col2im_job());
    return y_.write(job_.data.y, first_out_, outs_, y_tile_.get() + owned_offset_,
                    job_.data.epilogue);
  }

  // A task is (tile, group, input block).
  bool to_x(Index task) {
    const Index blocks = ceil_div(plan_.x_channels, blocking_.in_block);
    const Index group = task / blocks % plan_.groups, first = task % blocks * blocking_.in_block;
    const Index in = group * plan_.x_channels + first;
    const Index ins = lesser(blocking_.in_block, plan_.x_channels - first);
    move_to(task / blocks / plan_.groups);
    std::fill_n(x_tile_.get(), job_.x_tile.size, T{});
    for (Index i = 0; !bias_.empty() && i < positions(); ++i) {
      std::copy_n(&bias_[in], ins, x_tile_.get() + i * x_step_);
    }
    for (Index block = 0; block * blocking_.out_block < plan_.y_channels; ++block) {
      unfold(group, block);
      const KRange range{0, 0, width_};
      for (Index row = 0; row < ins; row += blocking_.panel_rows) {
        const Panel panel{in + row, lesser(blocking_.panel_rows, ins - row), out_, 0, width_};
        const auto [weights, step] = read_panel(panel);
        kernels_.dots({positions(), panel.rows, columns_.get(), nullptr, column_step_, weights,
                       step, &range, 1, x_tile_.get() + row, x_step_});
      }
    }
    return x_.write(job_.data.x, in, ins, x_tile_.get(), job_.data.epilogue);
  }

  void read_x(Index first, Index count) {
    if (std::exchange(staged_, first) == first) return;
    x_.read(job_.data.x, first, count, x_tile_.get());
    for (Index i = 0; cleans_ && i < positions(); ++i)
      zero_non_finite(x_tile_.get() + i * x_step_, count);
  }

  Index positions() const { return origins_.size(); }

  void move_to(Index tile) {
    if (tile == tile_) return;
    tile_ = tile;
    unfolded_ = staged_ = -1;
    const OverlapBoxes boxes = overlap_boxes(plan_, job_.tiling.box(tile));
    const Box& y_box = plan_.target == Target::kY ? boxes.owned : boxes.y;
    Extents pitch{};
    Index corner = 0;
    owned_offset_ = 0;
    for (int a = 0; a < plan_.rank; ++a) {
      const ConvAxis& axis = plan_.axes[a];
      pitch[a] = job_.y_tile.pitch[a] * axis.stride;
      corner += (boxes.x.begin[a] * axis.stride - axis.offset - boxes.y.begin[a]) *
                (boxes.x.size[a] > 0 ? job_.y_tile.pitch[a] : 0);
      owned_offset_ += (y_box.begin[a] - boxes.y.begin[a]) * job_.y_tile.pitch[a];
    }
    list_offsets(plan_.rank, boxes.x.size, pitch, origins_);
    for (Index& origin : origins_) origin += corner;
    rows_.resize(positions());
    for (Index i = 0; i < positions(); ++i) rows_[i] = i * x_step_;
    x_layout_ = tile_layout(false, plan_.rank, boxes.x.size, blocking_.in_block);
    x_ = TileMap(job_.x, x_layout_);
    x_.move_to(boxes.x);
    y_.move_to(y_box);
  }

  void select_outputs(Index group, Index block) {
    out_ = block * blocking_.out_block;
    first_out_ = group * plan_.y_channels + out_;
    const Index outs = lesser(blocking_.out_block, plan_.y_channels - out_);
    if (std::exchange(outs_, outs) == outs) return;
    width_ = outs * blocking_.taps;
    if (!blocking_.in_place && plan_.target != Target::kW) taps_ = job_.map_taps(outs);
    column_runs_.clear();
    const auto add = [&](Index tile, Index length) {
      if (!column_runs_.empty() && column_runs_.back().tile + column_runs_.back().length == tile) {
        column_runs_.back().length += length;
      } else {
        column_runs_.push_back(
            {column_runs_.empty() ? 0 : column_runs_.back().column + column_runs_.back().length,
             tile, length});
      }
    };
    for (Index c = 0; c < (blocking_.taps_inner ? outs : 1); ++c) {
      for (Index tap : job_.tile_taps) {
        add(c * job_.y_tile.plane + tap, blocking_.taps_inner ? 1 : outs);
      }
    }
  }

  Col2Im<T> col2im_job() const {
    return {columns_.get(),
            column_step_,
            y_tile_.get(),
            origins_.data(),
            positions(),
            column_runs_.data(),
            static_cast<Index>(column_runs_.size())};
  }

  void start_outputs(const T* bias) {
    const TileLayout& layout = job_.y_tile;
    T* tile = y_tile_.get();
    if (!bias) {
      std::fill_n(tile, layout.size, T{});
    } else if (layout.planar) {
      for (Index c = 0; c < outs_; ++c) std::fill_n(tile + c * layout.plane, layout.plane, bias[c]);
    } else {
      for (Index at = 0; at < layout.size; at += layout.pitch[plan_.rank - 1]) {
        std::copy_n(bias, outs_, tile + at);
      }
    }
  }

  // Gathers, for each position of x, the outputs that its columns belong to.
  void unfold(Index group, Index block) {
    select_outputs(group, block);
    if (std::exchange(unfolded_, first_out_) == first_out_) return;
    if (y_.has_holes()) start_outputs(nullptr);
    y_.read(job_.data.y, first_out_, outs_, y_tile_.get());
    kernels_.im2col(col2im_job());
    for (Index i = 0; cleans_ && i < positions(); ++i)
      zero_non_finite(columns_.get() + i * column_step_, width_);
    clear_slack(columns_.get(), positions(), width_, column_step_);
  }

  // Whole vectors are multiplied, and stale values past the last column could be slow subnormals.
  static void clear_slack(T* matrix, Index rows, Index columns, Index step) {
    const Index slack = round_up(columns, kRowUnit) - columns;
    for (Index row = 0; slack > 0 && row < rows; ++row) {
      std::fill_n(matrix + row * step + columns, slack, T{});
    }
  }

  Index first_of(const Panel& panel) const {
    return panel.row * plan_.w_x_stride + panel.out * plan_.w_y_stride + panel.column;
  }
  Index channels_of(const Panel& panel) const {
    return blocking_.taps_inner ? panel.columns : outs_;
  }

  // The panel's first weight, and the step between its rows.
  std::pair<const T*, Index> read_panel(const Panel& panel) {
    if (blocking_.in_place)
      return {static_cast<const T*>(job_.data.w) + first_of(panel), plan_.w_x_stride};
    if (!(std::exchange(held_, panel) == panel)) {
      taps_.read(job_.data.w, first_of(panel), panel.rows, channels_of(panel), panel_.get());
      clear_slack(panel_.get(), panel.rows, panel.columns, panel_step_);
    }
    return {panel_.get(), panel_step_};
  }

  const Job& job_;
  const bool cleans_;
  const std::vector<T>& bias_;
  const ConvPlan& plan_;
  const OverlapBlocking& blocking_;
  const MathKernels<T>& kernels_;
  const Index column_step_, panel_step_, x_step_;
  TileLayout x_layout_;  // Of the current box, whose positions are consecutive rows.
  TileMap x_, y_;
  Scratch<T> x_tile_, y_tile_, columns_, panel_;

  Index tile_ = -1, unfolded_ = -1, staged_ = -1, owned_offset_ = 0;
  Indices origins_, rows_;
  Index out_ = 0, first_out_ = 0, outs_ = 0, width_ = 0;
  std::vector<ColumnRun> column_runs_;
  Panel held_{-1, 0, 0, 0, 0};
  TapMap taps_;
};

Index count_blocks(const ConvPlan& plan, const OverlapBlocking& blocking) {
  return plan.groups * ceil_div(plan.x_channels, blocking.in_block) *
         (plan.target == Target::kX ? 1 : ceil_div(plan.y_channels, blocking.out_block));
}

// Wide blocks read the weight fastest, so they are halved only until each thread has one. No sum
// runs across them, so the results stay the same.
void narrow_blocks(const ConvPlan& plan, Index wanted, OverlapBlocking& blocking) {
  using namespace machine::overlap_add;
  const Index unit = blocking.taps_inner ? kRowUnit / std::gcd(blocking.taps, kRowUnit) : kRowUnit;
  while (plan.target != Target::kX && count_blocks(plan, blocking) < wanted) {
    const Index half = round_up(blocking.out_block / 2, unit);
    if (half >= blocking.out_block || half * blocking.taps < kLeastColumns) break;
    blocking.out_block = half;
  }
  while (plan.target != Target::kY && count_blocks(plan, blocking) < wanted &&
         blocking.in_block > kLeastRows) {
    blocking.in_block = round_up(ceil_div(blocking.in_block, 2), kLeastRows);
    blocking.panel_rows = lesser(blocking.panel_rows, blocking.in_block);
  }
}

template <class T>
bool sum(const Job& job, Index threads) {
  const ConvPlan& plan = job.plan;
  const OverlapBlocking& blocking = job.blocking;
  const TapMap whole = job.map_taps(blocking.out_block),
               last = job.map_taps((plan.y_channels - 1) % blocking.out_block + 1);
  const std::vector<T> no_bias;
  if (job.data.bias) sum_bias(plan, job.data);
  return sum_weight_splits<T>(
      plan, job.data, count_blocks(plan, blocking), blocking.splits,
      blocking.panel_rows * job.panel_step(), threads,
      [&](bool cleans) { return std::make_unique<Worker<T>>(job, no_bias, cleans); },
      [&](Index index, const T* sums) {
        const WeightBlock block(plan, blocking, index);
        const Index out = block.out_block * blocking.out_block;
        const Index outs = lesser(blocking.out_block, plan.y_channels - out);
        return (outs == blocking.out_block ? whole : last)
            .write(job.data.w, block.in * plan.w_x_stride + out * plan.w_y_stride, block.ins,
                   blocking.taps_inner ? outs * blocking.taps : outs, sums);
      });
}

// Towards y no zero stands in for a term, so results that are not finite are right.
template <class T>
bool run(const ConvPlan& plan, OverlapBlocking blocking, const ConvData& data) {
  const Index threads = threads_for(blocking.cycles);
  Tiling tiling = blocking.tiling;
  narrow_blocks(plan,
                ceil_div(threads, plan.target == Target::kW ? blocking.splits : tiling.count()),
                blocking);
  if (plan.target == Target::kW) return sum<T>(Job(plan, blocking, tiling, data), threads);

  const Index blocks = count_blocks(plan, blocking);
  // Every tile reads all the weights, so cut the positions only where channels are too few.
  if (blocks < 3 * threads) tiling = shared_tiling(plan, blocking, blocks, threads);
  const Job job(plan, blocking, tiling, data);
  const std::vector<T> bias = read_bias<T>(plan, data.bias);
  parallel_workers(blocks * tiling.count(), threads, 1, [&] { return Worker<T>(job, bias); });
  return job.finite || plan.target == Target::kY;
}

}  // namespace

std::optional<Schedule> schedule_overlap_add(const Request& request) {
  const ConvPlan& plan = request.plan;
  const std::optional<OverlapBlocking> found = overlap_blocking(plan);
  if (!found) return {};
  const OverlapBlocking& blocking = *found;
  return Schedule{blocking.cycles, blocking.bytes, 0, [&plan, blocking](const ConvData& data) {
                    return plan.number == Number::kFloat64 ? run<double>(plan, blocking, data)
                                                           : run<float>(plan, blocking, data);
                  }};
}

}  // namespace tpe::cpu
