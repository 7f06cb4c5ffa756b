// `pointwise`: a kernel of one tap between contiguous tensors, towards x or y. It is one GEMM,
//
//   result[channel, position] = bias[channel] + sum over c of  w[channel, c] * source[c, position]
//
//   1. A stretch of positions of every source channel is staged as a planar tile.
//   2. A few result channels at a time are multiplied, by the weight as it lies, and go from the
//      registers straight to the tensor. Nothing is packed or transposed.
//   3. The positions that fill no vector are dot products, or one more vector that overlaps.
#include "cpu/conv/algorithm.h"
#include "cpu/conv/bias.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/stage.h"
#include "cpu/conv/trim.h"

namespace tpe::cpu {
namespace {

using namespace machine::pointwise;

// A task is a stretch of one sample, one group, and a block of its result channels.
struct Blocking {
  explicit Blocking(const ConvPlan& flat)
      : plan(flat),
        to_y(plan.target == Target::kY),
        sources(to_y ? plan.x_channels : plan.y_channels),
        results(to_y ? plan.y_channels : plan.x_channels),
        source_stride(to_y ? plan.w_x_stride : plan.w_y_stride),
        result_stride(to_y ? plan.w_y_stride : plan.w_x_stride),
        length(plan.axes[1].x_size),
        stretch(block_size(length,
                           std::clamp(kTileBytes / size_of(plan.number) / sources, kLeastPositions,
                                      kMostPositions),
                           kLeastPositions)),
        // A remainder of less than a vector joins the last stretch.
        stretches(ceil_div(length - lanes_of(plan.number) + 1, stretch)),
        blocks(ceil_div(results, kBlockChannels)) {}

  Index tiles() const { return plan.axes[0].x_size * stretches * plan.groups; }
  // How many positions at the end are cheaper as dot products.
  Index dotted() const {
    const Index lanes = lanes_of(plan.number), rest = length % lanes;
    const double each = machine::dots::kSumCycles * sources / lanes + machine::dots::kReduceCycles;
    return source_stride == 1 && rest * each < sources / 2.0 ? rest : 0;
  }
  Extents largest_box() const { return {1, stretch + kRowUnit}; }

  ConvPlan plan;
  bool to_y;
  Index sources, results, source_stride, result_stride, length, stretch, stretches, blocks;
};

template <class T>
class Worker {
 public:
  Worker(const Blocking& blocking, const ConvData& data, const std::vector<T>& bias)
      : blocking_(blocking),
        plan_(blocking.plan),
        data_(data),
        bias_(bias),
        source_view_(blocking.to_y ? x_view(plan_) : y_view(plan_)),
        result_view_(blocking.to_y ? y_view(plan_) : x_view(plan_)),
        layout_(tile_layout(true, 2, blocking.largest_box(), blocking.sources)),
        source_(source_view_, layout_),
        result_(result_view_, layout_),
        tile_(layout_.size),
        dotted_(blocking.dotted()),
        columns_(dotted_ * blocking.sources) {
    for (Index row = 0; row < kBlockChannels; ++row) rows_[row] = row * blocking.result_stride;
  }

  void operator()(Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index tile = task / blocking_.blocks, group = tile % plan_.groups;
      if (std::exchange(staged_, tile) != tile) stage(tile / plan_.groups, group);
      const Index first = task % blocking_.blocks * kBlockChannels;
      multiply(group, first, lesser(kBlockChannels, blocking_.results - first));
    }
  }

 private:
  void stage(Index index, Index group) {
    const Index place = index % blocking_.stretches, first = place * blocking_.stretch;
    positions_ = place + 1 < blocking_.stretches ? blocking_.stretch : blocking_.length - first;
    const Box box{{index / blocking_.stretches, first}, {1, positions_}};
    source_.move_to(box);
    result_.move_to(box);
    source_.read(blocking_.to_y ? data_.x : data_.y, group * blocking_.sources, blocking_.sources,
                 tile_.get());
    for (Index p = 0; place + 1 == blocking_.stretches && p < dotted_; ++p) {
      const T* const column = tile_.get() + positions_ - dotted_ + p;
      for (Index c = 0; c < blocking_.sources; ++c) {
        columns_[p * blocking_.sources + c] = column[c * layout_.plane];
      }
    }
  }

  void multiply(Index group, Index row, Index rows) {
    void* const tensor = blocking_.to_y ? data_.y : data_.x;
    const Index channel = group * blocking_.results + row, lanes = lanes_of(plan_.number);
    const KRange range{0, 0, blocking_.sources};
    Gemm<T> gemm{rows, positions_ / lanes * lanes};
    gemm.a = static_cast<const T*>(data_.w) + group * plan_.x_channels * plan_.w_x_stride +
             row * blocking_.result_stride;
    gemm.rows = blocking_.source_stride == 1 ? rows_ : nullptr,
    gemm.a_step = blocking_.source_stride;
    gemm.b = tile_.get(), gemm.b_step = layout_.plane, gemm.ranges = &range, gemm.count = 1;
    gemm.c = static_cast<T*>(tensor) + result_.channel_offset(channel) / sizeof(T);
    gemm.c_step = result_view_.channel_stride;
    gemm.row_bias = bias_.empty() ? nullptr : &bias_[channel];
    // The next block's rows follow this one's.
    Prefetch ahead(gemm.a + rows * blocking_.result_stride, sizeof(T) * rows * blocking_.sources,
                   tile_steps(rows, gemm.n, blocking_.sources, plan_.number));
    if (sizeof(T) * blocking_.sources * blocking_.results > kNearWeightBytes) gemm.ahead = &ahead;
    math_kernels<T>().gemm(gemm);
    if (gemm.n < positions_ && dotted_ > 0) {
      gemm.c += gemm.n, gemm.n = dotted_, gemm.b = columns_.data(), gemm.b_step = blocking_.sources;
      for (Index r = 0; r < rows; ++r) {
        std::fill_n(gemm.c + r * gemm.c_step, dotted_, gemm.row_bias ? gemm.row_bias[r] : 0);
      }
      math_kernels<T>().dots(gemm);
    } else if (gemm.n < positions_) {
      gemm.n = lanes, gemm.b += positions_ - lanes, gemm.c += positions_ - lanes;
      math_kernels<T>().gemm(gemm);
    }
    result_.finish(tensor, channel, rows, data_.epilogue);
  }

  const Blocking& blocking_;
  const ConvPlan& plan_;
  const ConvData& data_;
  const std::vector<T>& bias_;
  const TensorView source_view_, result_view_;
  const TileLayout layout_;
  TileMap source_, result_;
  Scratch<T> tile_;
  const Index dotted_;
  std::vector<T> columns_;  // The channels of each dotted position, side by side.
  Index rows_[kBlockChannels], staged_ = -1, positions_ = 0;
};

// No zero stands in for a term, so results that are not finite are right.
template <class T>
bool run(const Blocking& blocking, double cycles, const ConvData& data) {
  const std::vector<T> bias = read_bias<T>(blocking.plan, data.bias);
  parallel_workers(blocking.tiles() * blocking.blocks, threads_for(cycles), blocking.blocks,
                   [&] { return Worker<T>(blocking, data, bias); });
  return true;
}

}  // namespace

std::optional<Schedule> schedule_pointwise(const Request& request) {
  const Number number = request.plan.number;
  if (request.plan.target == Target::kW || size_of(number) < sum_size(number)) return {};
  const ConvPlan plan = flattened(request.plan, 1);
  const ConvAxis& axis = plan.axes[plan.rank - 1];
  if (plan.rank != 2 || !passes_through(axis) || axis.x_stride != 1 || axis.y_stride != 1 ||
      axis.x_size < lanes_of(number)) {
    return {};
  }
  const Blocking blocking(plan);
  if (blocking.source_stride != 1 && blocking.result_stride != 1 && blocking.results > 1) return {};
  const double bytes =
      static_cast<double>(size_of(number)) * blocking.sources * blocking.largest_box()[1];
  if (bytes > machine::kMaxTileBytes) return {};

  const Index positions = ceil_div(blocking.length - blocking.dotted(), blocking.stretches);
  const bool far = blocking.source_stride > 1 &&
                   1.0 * size_of(number) * blocking.sources * blocking.results > kNearWeightBytes;
  const double each =
      (far ? kAcrossPenalty : 1) * gemm_cycles(number, blocking.results, positions,
                                               blocking.sources, 1, machine::gemm::kIndirectRows);
  const double staging = staging_cycles(x_view(plan), true, {1, positions}, blocking.sources);
  const double cycles =
      kSetupCycles + blocking.tiles() * (staging + each + blocking.blocks * kCallCycles);
  return Schedule{cycles, bytes, 0, [blocking, cycles](const ConvData& data) {
                    return blocking.plan.number == Number::kFloat64
                               ? run<double>(blocking, cycles, data)
                               : run<float>(blocking, cycles, data);
                  }};
}

}  // namespace tpe::cpu
