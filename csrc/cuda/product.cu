// The tiled matrix product of a `Contraction`. A block gathers tiles of a and b into shared memory,
// and each thread keeps 4 x 4 sums in registers. A short c is split along k to fill the GPU.
//
// An absent entry is staged as -0, and a real -0 as +0. Zeros do no harm unless a tile holds an inf
// or a NaN; such a tile takes a slower loop that leaves the absent entries out.
#include "cuda/algorithms.h"
#include "cuda/reduce.cuh"

namespace tpe::cuda {
namespace {

constexpr int kDepth = 16;  // The steps of k in one tile.
constexpr int kSide = 4;
constexpr int kDigits = kVolumeAxes + 2;

// A row's or a column's share of an entry's offset and positions. Offsets wrap around, since those
// of absent entries can be anything.
struct alignas(16) Place {
  uint32_t offset;
  int at[kVolumeAxes];
};

// A `Range` and its `Steps` through one matrix. The lead digit is the first or the last.
struct Walk {
  Divider<int> sizes[kDigits];
  uint32_t strides[kDigits];
  int positions[kVolumeAxes];
  int count;
  Place origin;

  __device__ Place place(int index) const {
    Place place = origin;
    const bool outside = index >= count;
#pragma unroll
    for (int d = kDigits - 1; d >= 0; --d) {
      const int digit = sizes[d].pop(index);
      place.offset += digit * strides[d];
      if (d >= 1 && d <= kVolumeAxes) place.at[d - 1] += digit * positions[d - 1];
    }
    // Far enough out that neither a real share nor a second such one brings it back in.
    if (outside) place.at[0] = INT32_MIN / 2;
    return place;
  }
};

struct Operand {
  Walk rows, columns;
  uint32_t group_stride;
  int begins[kVolumeAxes], extents[kVolumeAxes], strides[kVolumeAxes];
  Fold<int> folds[kVolumeAxes];
  bool extends;
  bool along_rows;  // Whether a warp covers adjacent rows, rather than adjacent columns.

  __device__ Place row(int group, int index) const {
    Place place = rows.place(index);
    place.offset += group * group_stride;
    return place;
  }

  // Returns false for an absent entry.
  template <bool kExtends>
  __device__ bool find(const Place& first, const Place& second, uint32_t& offset) const {
    offset = first.offset + second.offset;
    bool present = true;
#pragma unroll
    for (int a = 0; a < kVolumeAxes; ++a) {
      const int at = first.at[a] + second.at[a];
      present &= within(at, extents[a]);
      if (kExtends) {
        const int t = present ? at + begins[a] : 0;
        offset += static_cast<uint32_t>(folds[a](t) - t) * strides[a];
      }
    }
    return present;
  }
};

struct Product {
  Operand a, b, c;
  Divider<int> row_tiles, column_tiles, channel_stride, channels;
  int bias_stride;
};

// The entries of a tile that one thread moves. They share a row or a column, whose place then stays
// in registers, and a warp reads the other places as a broadcast.
template <int kRows, int kColumns>
struct Share {
  static constexpr int kCount = kRows * kColumns / kThreads;

  int row, column, row_step, column_step;
  Place fixed;
  const Place* moving;

  __device__ Share(bool along_rows, const Place* rows, const Place* columns) {
    row = along_rows ? threadIdx.x % kRows : threadIdx.x / kColumns;
    column = along_rows ? threadIdx.x / kRows : threadIdx.x % kColumns;
    row_step = along_rows ? 0 : kThreads / kColumns;
    column_step = along_rows ? kThreads / kRows : 0;
    fixed = *(along_rows ? rows + row : columns + column);
    moving = along_rows ? columns + column : rows + row;
  }

  __device__ Place other(int e) const { return moving[e * (row_step + column_step)]; }
};

template <class T, int kM, int kN>
struct Tiles {
  Place m[kM], n[kN], a_k[kDepth], b_k[kDepth];
  union {
    // The extra elements spread a column over the banks, and keep rows aligned.
    struct {
      alignas(16) T a[kDepth][kM + 4];
      alignas(16) T b[kDepth][kN + 4];
    } in;
    T c[kN][kM + 1];
  };
};

// Copies a tile to shared memory. `probe` stays 0 unless it meets an inf or a NaN.
template <bool kExtends, class S, int kPitch>
__device__ void stage(const Operand& operand, const S* __restrict__ data, const Place* rows,
                      const Place* columns, Sum<S> (&tile)[kDepth][kPitch], Sum<S>& probe) {
  using Mine = Share<kPitch - 4, kDepth>;
  const Mine share(operand.along_rows, rows, columns);
  // The loads of a batch are all in flight before the first is used.
  constexpr int kBatch = lesser(Mine::kCount, kExtends ? 2 : 8);
#pragma unroll 1
  for (int first = 0; first < Mine::kCount; first += kBatch) {
    S values[kBatch];
    bool present[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      uint32_t offset;
      present[i] = operand.find<kExtends>(share.fixed, share.other(first + i), offset);
      values[i] = present[i] ? data[offset] : S{};
    }
#pragma unroll
    for (int i = 0, e = first; i < kBatch; ++i, ++e) {
      const Sum<S> zero = 0, value = to_sum(values[i]);
      probe += value * zero;
      tile[share.column + e * share.column_step][share.row + e * share.row_step] =
          present[i] ? value + zero : -zero;
    }
  }
}

template <class T>
__device__ bool is_absent(T value) {
  return value == 0 && signbit(value);
}

template <bool kCareful, class T>
__device__ void add_outer_product(const T* a_row, const T* b_row, T (&sums)[kSide][kSide]) {
  const auto a = *reinterpret_cast<const Pack<T, kSide>*>(a_row);
  const auto b = *reinterpret_cast<const Pack<T, kSide>*>(b_row);
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j < kSide; ++j) {
      if (!kCareful || !(is_absent(a.at[i]) || is_absent(b.at[j]))) sums[i][j] += a.at[i] * b.at[j];
    }
  }
}

template <class S, int kM, int kN>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 8 ? 2 : 3)
    product_kernel(const __grid_constant__ Product plan, const S* __restrict__ a,
                   const S* __restrict__ b, const S* __restrict__ bias, const Output<S> c) {
  static_assert(kM * kN == kThreads * kSide * kSide && kM <= kThreads);
  using T = Sum<S>;
  auto& tiles = shared<Tiles<T, kM, kN>>();
  const int thread = threadIdx.x;
  int group = blockIdx.x;
  const int first_n = plan.column_tiles.pop(group) * kN, first_m = plan.row_tiles.pop(group) * kM;
  if (thread < kM) tiles.m[thread] = plan.a.row(group, first_m + thread);
  if (thread < kN) tiles.n[thread] = plan.b.row(group, first_n + thread);

  const int m = thread / (kN / kSide) * kSide, n = thread % (kN / kSide) * kSide;
  T sums[kSide][kSide] = {};
  for (int k = blockIdx.y * kDepth; k < plan.a.columns.count; k += gridDim.y * kDepth) {
    // Two warps, so that neither waits for the other.
    if (thread < kDepth) tiles.a_k[thread] = plan.a.columns.place(k + thread);
    if (within(thread - 32, kDepth)) tiles.b_k[thread - 32] = plan.b.columns.place(k + thread - 32);
    __syncthreads();  // The places are written, and the last tiles are used up.
    T probe = 0;
    if (plan.a.extends || plan.b.extends) {
      stage<true>(plan.a, a, tiles.m, tiles.a_k, tiles.in.a, probe);
      stage<true>(plan.b, b, tiles.n, tiles.b_k, tiles.in.b, probe);
    } else {
      stage<false>(plan.a, a, tiles.m, tiles.a_k, tiles.in.a, probe);
      stage<false>(plan.b, b, tiles.n, tiles.b_k, tiles.in.b, probe);
    }
    if (__syncthreads_or(probe != 0)) {  // The tiles are written, and the places used up.
#pragma unroll 1
      for (int d = 0; d < kDepth; ++d) {
        add_outer_product<true>(&tiles.in.a[d][m], &tiles.in.b[d][n], sums);
      }
    } else {
#pragma unroll 4
      for (int d = 0; d < kDepth; ++d) {
        add_outer_product<false>(&tiles.in.a[d][m], &tiles.in.b[d][n], sums);
      }
    }
  }

  // The sums pass through shared memory, so that a warp stores along the output.
  __syncthreads();  // c takes the place of the last tiles.
  if (thread < kM) tiles.m[thread] = plan.c.row(group, first_m + thread);
  if (thread < kN) tiles.n[thread] = plan.c.columns.place(first_n + thread);
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
#pragma unroll
    for (int j = 0; j < kSide; ++j) tiles.c[n + j][m + i] = sums[i][j];
  }
  __syncthreads();  // c and its places are written.
  const Share<kM, kN> share(plan.c.along_rows, tiles.m, tiles.n);
#pragma unroll 2
  for (int e = 0; e < share.kCount; ++e) {
    uint32_t offset;
    if (!plan.c.find<false>(share.fixed, share.other(e), offset)) continue;
    T sum = tiles.c[share.column + e * share.column_step][share.row + e * share.row_step];
    if (bias && blockIdx.y == 0) {
      int rest = offset;
      plan.channel_stride.pop(rest);
      sum += to_sum(bias[plan.channels.pop(rest) * plan.bias_stride]);
    }
    c.put(offset, sum);
  }
}

Walk walk_of(const Range& range, const Steps& steps, const Matrix& matrix) {
  Walk walk{};
  const int lead = range.lead_inner ? kDigits - 1 : 0;
  walk.sizes[kDigits - 1 - lead] = 1;
  walk.sizes[lead] = range.lead;
  walk.strides[lead] = steps.lead_stride;
  for (int a = 0; a < kVolumeAxes; ++a) {
    walk.sizes[a + 1] = range.sizes[a];
    walk.strides[a + 1] = steps.positions[a] * matrix.axes[a].window.stride;
    walk.positions[a] = steps.positions[a];
  }
  walk.count = static_cast<int>(range.count());
  return walk;
}

// How far apart in memory neighbouring indices mostly are.
Index spacing(const Walk& walk) {
  for (int d = kDigits - 1; d >= 0; --d) {
    if (walk.sizes[d].value > 1) return std::abs(Index{static_cast<int>(walk.strides[d])});
  }
  return kMaxExtent;
}

Operand operand_of(const Matrix& matrix, const Range& rows, const Range& columns) {
  Operand operand{walk_of(rows, matrix.rows, matrix), walk_of(columns, matrix.columns, matrix)};
  operand.group_stride = matrix.group_stride;
  operand.along_rows = spacing(operand.rows) <= spacing(operand.columns);
  for (int a = 0; a < kVolumeAxes; ++a) {
    const auto& [origin, window] = matrix.axes[a];
    operand.rows.origin.offset += origin * window.stride;
    operand.rows.origin.at[a] = origin - window.begin;
    operand.begins[a] = window.begin;
    operand.extents[a] = window.end - window.begin;
    operand.strides[a] = window.stride;
    operand.folds[a] = {window.mode, window.size};
    operand.extends |= window.mode != Mode::kConstant;
  }
  return operand;
}

template <int kM, int kN>
void run(Context& context, const Contraction& from) {
  constexpr Index kLeastTiles = 4;  // For each split, to outweigh its copy of c.
  Product plan{operand_of(from.a, from.m, from.k), operand_of(from.b, from.n, from.k),
               operand_of(from.c, from.m, from.n)};
  plan.row_tiles = ceil_div(plan.c.rows.count, kM);
  plan.column_tiles = ceil_div(plan.c.columns.count, kN);
  plan.channel_stride = from.channel_stride;
  plan.channels = from.channels;
  plan.bias_stride = from.bias_stride;
  const Index blocks = from.groups * plan.row_tiles.value * plan.column_tiles.value;
  const Index splits = splits_for(blocks, plan.a.columns.count, kLeastTiles * kDepth);
  with_output(context, from.number, const_cast<void*>(from.c.data), from.output_count, splits,
              [&](auto zero, auto c) {
                using S = decltype(zero);
                launch(context, product_kernel<S, kM, kN>,
                       {blocks, splits, sizeof(Tiles<Sum<S>, kM, kN>)}, plan,
                       static_cast<const S*>(from.a.data), static_cast<const S*>(from.b.data),
                       static_cast<const S*>(from.bias), c);
              });
}

}  // namespace

void product(Context& context, const Contraction& contraction, bool thin) {
  thin ? run<256, 16>(context, contraction) : run<64, 64>(context, contraction);
}

}  // namespace tpe::cuda
