// Depthwise layers and both of their gradients, for tensors whose positions are adjacent:
//
//   target[c, q and phase] = sum over j of w[c, phase, j] * source[c, q, j]   (conv/gather.h)
//   w[c, j]                = sum over q of x[c, q] * y[c, q, j]
//
// 1. A block notes the offset of each row and column of its box, through the boundary mode.
// 2. It stages the box as floats, and with it the weights, or towards w the tile of x.
// 3. A thread multiplies a run of 8 positions by a segment of up to 4 taps, from 12 staged values.
//    Towards x and y it keeps the run and goes through the segments, and towards w the reverse. So
//    one kernel serves every rank, size of kernel, stride and dilation.
// 4. The sums pass through shared memory, so that the phases interleave and rows leave whole.
//
// An absent value is staged as -0, and a real -0 as +0. Zeros do no harm unless they meet an
// infinity, so sums that come out as NaN are made again without the absent terms.
#include "cuda/conv/depthwise/tiling.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/runtime/reduce.cuh"

namespace tpe::cuda {
namespace {

using Run = Pack<float, kRun>;
using Taps = Pack<float, kSegmentTaps>;
using Values = Pack<float, kRun + kSegmentTaps>;

struct Tile {
  int first[kGatherAxes];  // The first plane, and the first q of each axis.

  __device__ Tile(const DepthwiseTiling& tiling, int index) {
#pragma unroll
    for (int a = kLastAxis; a >= 0; --a) {
      first[a] = tiling.box[a].tiles.pop(index) * tiling.box[a].tile.value;
    }
  }
};

// Sets `table[i] = entry(i)`, and returns the table's end.
template <class T, class F>
__device__ T* tabulate(T* table, int count, F entry) {
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kThreads) table[i] = entry(i);
  return table + count;
}

// Stages the matrix whose entry is the element at its row's offset plus its column's. `offsets` has
// the rows' and then the columns'. A null `data` holds ones.
template <class S>
__device__ void stage(float* to, const S* __restrict__ data, const int* offsets, int rows,
                      const Divider<int>& columns) {
  constexpr int kInFlight = 4;
  const int count = rows * columns.value;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kInFlight * kThreads) {
    S values[kInFlight];
    bool live[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      int row = min(first + i * kThreads, count - 1);
      const int column = columns.pop(row), offset = joined(offsets[row], offsets[rows + column]);
      live[i] = offset >= 0;
      values[i] = live[i] && data ? data[offset] : from_sum<S>(1);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int entry = first + i * kThreads;
      if (entry < count) to[entry] = live[i] ? to_sum(values[i]) + 0.0f : -0.0f;
    }
  }
}

// The offset of a plane, in a tensor with these strides. `channel` is negative unless the planes
// are the samples of that channel.
__device__ int plane_offset(const DepthwiseTiling& tiling, int plane, int channel, int batch_stride,
                            int channel_stride) {
  if (plane >= tiling.planes) return -1;
  if (channel < 0) channel = tiling.channels.pop(plane);
  return plane * batch_stride + channel * channel_stride;
}

// Notes the offsets of the box's rows and columns, and returns their end.
__device__ int* locate_box(const DepthwiseTiling& tiling, const Tile& tile, int channel) {
  const Gather& gather = tiling.gather;
  const auto along = [&](int a, int slot) {
    return tiling.box[a].source_offset(gather.axes[a], tile.first[a], 0, slot);
  };
  int* const columns = tabulate(shared<int>(tiling.offsets_at), tiling.box_rows, [&](int row) {
    const int inner = along(2, tiling.box[2].slots.pop(row));
    const int outer = along(1, tiling.box[1].slots.pop(row));
    return joined(joined(inner, outer),
                  plane_offset(tiling, tile.first[0] + row, channel, gather.axes[0].source.stride,
                               gather.source_channel_stride));
  });
  return tabulate(columns, tiling.box_columns.value,
                  [&](int slot) { return along(kLastAxis, slot); });
}

// The first tap of a segment on each axis. On the last, its others follow `lines` apart.
struct SegmentTaps {
  int j[kGatherAxes], line, along;

  __device__ SegmentTaps(const DepthwiseTiling& tiling, int segment) {
    along = tiling.line_segments.pop(segment) * kSegmentTaps;
    line = tiling.lines.pop(segment);
    j[kLastAxis] = line + along * tiling.lines.value;
    j[2] = tiling.taps[2].pop(segment);
    j[1] = segment;
  }
};

__device__ Segment segment_of(const DepthwiseTiling& tiling, int segment) {
  const GatherAxis* axes = tiling.gather.axes;
  const BoxAxis* box = tiling.box;
  const SegmentTaps taps(tiling, segment);
  const int row =
      box[1].slot_of(axes[1], taps.j[1]) * box[2].slots.value + box[2].slot_of(axes[2], taps.j[2]);
  int left = max(axes[kLastAxis].taps - taps.j[kLastAxis], 0) + tiling.lines.value - 1;
  tiling.lines.pop(left);
  return {row * tiling.box_columns.value + taps.line * box[kLastAxis].length.value + taps.along,
          min(left, kSegmentTaps)};
}

// The offset within a channel's weights of entry [phases][segment][tap], or -1 if it has none.
__device__ int weight_offset(const DepthwiseTiling& tiling, int entry) {
  int phases = entry / kSegmentTaps, offset = 0;
  SegmentTaps taps(tiling, tiling.segments.pop(phases));
  taps.j[kLastAxis] += entry % kSegmentTaps * tiling.lines.value;
#pragma unroll
  for (int a = kLastAxis; a > 0; --a) {
    const GatherAxis& axis = tiling.gather.axes[a];
    offset = joined(offset, axis.w_offset(axis.phases.pop(phases), taps.j[a]));
  }
  return offset;
}

// A row of sums is [plane][q][phase][q][phase], over the first two spatial axes.
struct RowDigits {
  int q[3], phases[3];

  __device__ RowDigits(const DepthwiseTiling& tiling, int row) {
#pragma unroll
    for (int a = 2; a > 0; --a) {
      phases[a] = tiling.gather.axes[a].phases.pop(row);
      q[a] = tiling.box[a].tile.pop(row);
    }
    q[0] = row;
  }

  __device__ uint16_t slot(const DepthwiseTiling& tiling) const {
    return ((q[0] * tiling.box[1].slots.value + q[1]) * tiling.box[2].slots.value + q[2]) *
           tiling.box_columns.value;
  }
};

__device__ bool is_absent(float value) { return __float_as_uint(value) == 0x80000000; }

template <int kCount>
__device__ bool has_nan(const Pack<float, kCount>& sums) {
  bool found = false;
#pragma unroll
  for (float sum : sums.at) found |= sum != sum;
  return found;
}

// Calls `add(position, tap, value)` for each term of a run and a segment.
template <class F>
__device__ void each_term(const float* staged, int taps, F add) {
  const Values values = *reinterpret_cast<const Values*>(staged);
#pragma unroll
  for (int tap = 0; tap < kSegmentTaps; ++tap) {
    if (tap >= taps) break;
#pragma unroll
    for (int p = 0; p < kRun; ++p) add(p, tap, values.at[p + tap]);
  }
}

template <bool kCareful>
__device__ void add_product(float& sum, float first, float second) {
  if (!kCareful || !(is_absent(first) || is_absent(second))) sum += first * second;
}

template <bool kCareful>
__device__ Run sum_run(const DepthwiseTiling& tiling, const float* staged, const Taps* weights) {
  Run sums = {};
#pragma unroll 1
  for (int s = 0; s < tiling.segments.value; ++s) {
    const Segment segment = shared<Segment>(tiling.segments_at)[s];
    const Taps factors = weights[s];
    each_term(staged + segment.slot, segment.taps, [&](int p, int tap, float value) {
      add_product<kCareful>(sums.at[p], factors.at[tap], value);
    });
  }
  return sums;
}

template <bool kCareful>
__device__ Taps sum_segment(const float* staged, int taps, const Run& factors) {
  Taps sums = {};
  each_term(staged, taps, [&](int p, int tap, float value) {
    add_product<kCareful>(sums.at[tap], factors.at[p], value);
  });
  return sums;
}

template <class S>
__device__ Row row_of(const DepthwiseTiling& tiling, const Tile& tile, const Writer<S>& writer,
                      int row) {
  const GatherAxis* axes = tiling.gather.axes;
  const RowDigits digits(tiling, row);
  int plane = tile.first[0] + digits.q[0];
  int offset =
      plane_offset(tiling, plane, -1, axes[0].target_stride, tiling.gather.target_channel_stride);
#pragma unroll
  for (int a = 1; a <= 2; ++a) {
    const int at =
        (tile.first[a] + digits.q[a]) * axes[a].phases.value + digits.phases[a] - axes[a].shift;
    offset = joined(offset, within(at, axes[a].size) ? at * axes[a].target_stride : -1);
  }
  const int phases = digits.phases[1] * axes[2].phases.value + digits.phases[2];
  const int weights = digits.q[0] * (tiling.plane_weights.value / kSegmentTaps) +
                      phases * axes[kLastAxis].phases.value * tiling.segments.value;
  const Affine affine = writer.affine(tiling.channels.pop(plane));
  return {offset, digits.slot(tiling), static_cast<uint16_t>(weights), affine.factor,
          affine.addend};
}

template <int kWidth, class S>
__device__ void store(const DepthwiseTiling& tiling, int first_q, const Divider<int>& columns,
                      const Writer<S>& writer) {
  const GatherAxis& last = tiling.gather.axes[kLastAxis];
#pragma unroll 2
  for (int i = threadIdx.x; i < tiling.rows * columns.value; i += kThreads) {
    int r = i, q = columns.pop(r) * kWidth;
    const int at = first_q * last.phases.value + q - last.shift;
    const int phase = kWidth == 1 ? last.phases.pop(q) : 0;
    const Row row = shared<Row>(tiling.rows_at)[r];
    if (row.offset < 0 || !within(at, last.size)) continue;
    const float* sums = shared<float>(tiling.sums_at) + r * tiling.columns.value +
                        phase * tiling.box[kLastAxis].tile.value + q;
    writer.put(row.offset + at * last.target_stride, {row.factor, row.addend},
               *reinterpret_cast<const Pack<float, kWidth>*>(sums));
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, 4)
    depthwise_kernel(const __grid_constant__ DepthwiseTiling tiling, const S* __restrict__ source,
                     const S* __restrict__ w, const __grid_constant__ Writer<S> writer,
                     bool stores_packs) {
  const Tile tile(tiling, blockIdx.x);
  const int planes = tiling.box[0].tile.value;
  int* const w_offsets = locate_box(tiling, tile, -1);
  tabulate(w_offsets, planes, [&](int plane) {
    return plane_offset(tiling, tile.first[0] + plane, -1, 0, tiling.gather.w_group_stride);
  });
  tabulate(w_offsets + planes, tiling.plane_weights.value,
           [&](int entry) { return weight_offset(tiling, entry); });
  tabulate(shared<Segment>(tiling.segments_at), tiling.segments.value,
           [&](int segment) { return segment_of(tiling, segment); });
  tabulate(shared<Row>(tiling.rows_at), tiling.rows,
           [&](int row) { return row_of(tiling, tile, writer, row); });
  __syncthreads();  // The tables are written.
  stage(shared<float>(tiling.weights_at), w, w_offsets, planes, tiling.plane_weights);
  stage(shared<float>(), source, shared<int>(tiling.offsets_at), tiling.box_rows,
        tiling.box_columns);
  __syncthreads();  // The box and the weights are staged.

  tabulate(shared<Run>(tiling.sums_at), tiling.rows * tiling.columns.value / kRun, [&](int rest) {
    const int run = tiling.runs.pop(rest), phase = tiling.gather.axes[kLastAxis].phases.pop(rest);
    const Row row = shared<Row>(tiling.rows_at)[rest];
    const float* staged = shared<float>() + row.slot + run * kRun;
    const Taps* weights =
        shared<Taps>(tiling.weights_at) + row.weights + phase * tiling.segments.value;
    const Run sums = sum_run<false>(tiling, staged, weights);
    return has_nan(sums) ? sum_run<true>(tiling, staged, weights) : sums;
  });
  __syncthreads();  // The sums are written.
  if (stores_packs) {
    store<kStoreWidth>(tiling, tile.first[kLastAxis], tiling.store_columns, writer);
  } else {
    store<1>(tiling, tile.first[kLastAxis], tiling.columns, writer);
  }
}

// A block sums one split of one channel's tiles. Each segment has the same number of its threads.
template <class S>
__global__ void __launch_bounds__(kThreads, 3)
    depthwise_weight_kernel(const __grid_constant__ DepthwiseTiling tiling, const S* __restrict__ x,
                            const S* __restrict__ y, const Output<S> w) {
  const int channel = blockIdx.x, lanes = kThreads / tiling.segments.value;
  const int own = threadIdx.x / lanes, runs = tiling.rows * tiling.runs.value;
  const bool has_segment = own < tiling.segments.value;
  const Segment segment = segment_of(tiling, has_segment ? own : 0);
  Row* const rows = shared<Row>(tiling.rows_at);
  tabulate(rows, tiling.rows, [&](int row) { return Row{0, RowDigits(tiling, row).slot(tiling)}; });
  Taps totals = {};
#pragma unroll 1
  for (int index = blockIdx.y; index < tiling.tiles; index += gridDim.y) {
    const Tile tile(tiling, index);
    const auto along = [&](int a, int q) {
      return tiling.x[a].offset(tiling.x[a].begin + tile.first[a] + q);
    };
    int* const x_offsets = locate_box(tiling, tile, channel);
    tabulate(x_offsets, tiling.rows, [&](int row) {
      const RowDigits digits(tiling, row);
      return joined(joined(along(1, digits.q[1]), along(2, digits.q[2])),
                    plane_offset(tiling, tile.first[0] + digits.q[0], channel, tiling.x[0].stride,
                                 tiling.gather.target_channel_stride));
    });
    tabulate(x_offsets + tiling.rows, tiling.columns.value,
             [&](int q) { return along(kLastAxis, q); });
    __syncthreads();  // The tables are written, and the last tile is used up.
    stage(shared<float>(tiling.sums_at), x, x_offsets, tiling.rows, tiling.columns);
    stage(shared<float>(), y, shared<int>(tiling.offsets_at), tiling.box_rows, tiling.box_columns);
    __syncthreads();  // The tile is staged, and the tables are used up.
#pragma unroll 1
    for (int i = has_segment ? threadIdx.x % lanes : runs; i < runs; i += lanes) {
      int row = i;
      const int run = tiling.runs.pop(row);
      const float* staged = shared<float>() + rows[row].slot + run * kRun + segment.slot;
      const Run factors = shared<Run>(tiling.sums_at)[i];
      Taps sums = sum_segment<false>(staged, segment.taps, factors);
      if (has_nan(sums)) sums = sum_segment<true>(staged, segment.taps, factors);
#pragma unroll
      for (int tap = 0; tap < kSegmentTaps; ++tap) totals.at[tap] += sums.at[tap];
    }
  }

  shared<Taps>(tiling.weights_at)[threadIdx.x] = totals;
  __syncthreads();  // Every thread's totals are written.
  for (int entry = threadIdx.x; entry < tiling.plane_weights.value; entry += kThreads) {
    const int offset = weight_offset(tiling, entry);
    if (offset < 0) continue;
    const Taps* team = shared<Taps>(tiling.weights_at) + entry / kSegmentTaps * lanes;
    float sum = 0;
#pragma unroll 4
    for (int lane = 0; lane < lanes; ++lane) sum += team[lane].at[entry % kSegmentTaps];
    w.put(channel * tiling.gather.w_group_stride + offset, sum);
  }
}

template <class S>
void run(Context& context, const ConvPlan& plan, const DepthwiseTiling& tiling,
         const ConvData& data) {
  const size_t bytes = tiling.shared_bytes;
  if (plan.target == Target::kW) {
    const Index splits = splits_for(plan.groups, tiling.tiles, 1);
    with_output<S>(
        context, plan.number, data.w, element_count(plan, Target::kW), splits, [&](auto w) {
          launch(context, depthwise_weight_kernel<S>, {plan.groups, splits, bytes}, tiling,
                 static_cast<const S*>(data.x), static_cast<const S*>(data.y), w);
        });
    return;
  }
  const Writer<S> writer(plan, data);
  launch(context, depthwise_kernel<S>, {tiling.tiles, 1, bytes}, tiling,
         static_cast<const S*>(read_by(plan.target, data)), static_cast<const S*>(data.w), writer,
         tiling.has_whole_rows && writer.can_store_packs());
}

}  // namespace

std::optional<Schedule> schedule_depthwise(const ConvPlan& plan) {
  const std::optional<DepthwiseTiling> tiling = tile_depthwise(plan);
  if (!tiling) return {};
  const double blocks = 1.0 * tiling->tiles * (plan.target == Target::kW ? plan.groups : 1);
  return Schedule{launch_seconds(blocks, tiling->instructions()),
                  [plan, tiling = *tiling](Context& context, const ConvData& data) {
                    with_narrow_number(plan.number, [&](auto zero) {
                      run<decltype(zero)>(context, plan, tiling, data);
                    });
                  }};
}

}  // namespace tpe::cuda
