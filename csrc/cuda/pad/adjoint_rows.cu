// The adjoint of padding as a gather. A thread sums two packs of 16 bytes of one output row, over
// every padded row that read it: just one, away from the borders.
#include "cuda/pad/pad.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/numbers.cuh"

namespace tpe::cuda {
namespace {

constexpr int kMaxOuterAxes = 4;
constexpr int kPacks = 2;  // With one, finding the rows would take longer than moving them.

// The padding on one side. It reads the `count` elements from `begin` on, each `repeats` times,
// and the images of element i start at padded index `origin + slope * i`.
template <class I>
struct Side {
  I begin, count, repeats, origin, slope;

  __device__ bool reads(I i) const { return within(i - begin, count); }
  __device__ I images(I i) const { return reads(i) ? repeats : 0; }
};

template <class I>
struct Axis {
  Divider<I> size;
  I before, stride;
  Side<I> left, right;

  // The padded index of an image of element i, of which `on_left` are in the left side.
  __device__ I image(I i, I which, I on_left) const {
    return which + (which < on_left ? left.origin + left.slope * i
                                    : right.origin + right.slope * i - on_left);
  }
};

// A pack's elements are adjacent if rows are whole packs. If not, they are `threads` apart, so that
// a warp's single accesses are still adjacent.
template <class I>
struct Rows {
  int outer_rank;
  Axis<I> outer[kMaxOuterAxes];  // Innermost first.
  Axis<I> columns;
  Divider<I> threads;  // Of one row.
  I thread_count;
  bool packed_stores, packed_loads;
};

// The offset of one of the padded rows that read `row`. Sets `images` to their number.
template <class I>
__device__ I find_image(const Rows<I>& rows, I row, I which, I& images) {
  I offset = 0;
  images = 1;
#pragma unroll
  for (int a = 0; a < kMaxOuterAxes; ++a) {
    if (a == rows.outer_rank) break;
    const Axis<I>& axis = rows.outer[a];
    const I i = axis.size.pop(row), left = axis.left.images(i);
    const I count = 1 + left + axis.right.images(i);
    I position = i + axis.before;
    if (which > 0 && count > 1) {
      const I digit = which % count - 1;
      which /= count;
      if (digit >= 0) position = axis.image(i, digit, left);
    }
    images *= count;
    offset += position * axis.stride;
  }
  return offset;
}

// Offsets are unsigned, which saves instructions and lets those that are never used wrap around.
template <class I>
using Unsigned = std::make_unsigned_t<I>;

// The sum of the images of element i in both sides of the padded row at `row`.
template <class S, class I>
__device__ Sum<S> sum_sides(const Axis<I>& axis, I i, const S* __restrict__ padded,
                            Unsigned<I> row) {
  const I left = axis.left.images(i), count = left + axis.right.images(i);
  Sum<S> sum = 0;
#pragma unroll 1
  for (I which = 0; which < count; ++which) {
    sum += to_sum(padded[row + axis.image(i, which, left) * axis.stride]);
  }
  return sum;
}

template <class S, class I>
__global__ void __launch_bounds__(kThreads, sizeof(I) == 8   ? 1
                                            : sizeof(S) == 2 ? 3
                                                             : 4)
    adjoint_rows_kernel(const __grid_constant__ Rows<I> rows, const S* __restrict__ padded,
                        S* __restrict__ plain) {
  constexpr int kWidth = 16 / sizeof(S), kCount = kPacks * kWidth;
  using Chunk = Pack<S, kWidth>;
  I row = thread_index<I>();
  if (row >= rows.thread_count) return;
  const Axis<I>& columns = rows.columns;
  const I first = rows.threads.pop(row) * (rows.packed_stores ? kWidth : 1);
  const I step = rows.packed_stores ? 1 : rows.threads.value, length = columns.size.value;
  const auto column = [&](unsigned e) {
    return first + static_cast<I>(e / kWidth) * kWidth * rows.threads.value +
           static_cast<I>(e % kWidth) * step;
  };

  unsigned bordering = 0;  // A bit for each element that the row's own padding reads.
  if (columns.left.count + columns.right.count > 0) {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      bordering |= (columns.left.reads(column(e)) | columns.right.reads(column(e))) << e;
    }
  }

  Sum<S> sums[kCount] = {};
  I images = 1;
  for (I which = 0; which < images; ++which) {
    const Unsigned<I> source = find_image(rows, row, which, images);
    const Unsigned<I> stride = columns.stride, interior = source + columns.before * stride;
    // Columns past the end read the last ones again, and are not stored.
    Chunk chunks[kPacks];
    if (rows.packed_loads) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        const I i = min(column(p * kWidth), length - kWidth);
        chunks[p] = *reinterpret_cast<const Chunk*>(padded + (interior + i));
      }
    } else {
      // Stepping keeps the compiler from holding every column's offset in a register.
      const Unsigned<I> last = interior + (length - 1) * stride;
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        Unsigned<I> offset = interior + column(p * kWidth) * stride;
#pragma unroll
        for (int e = 0; e < kWidth; ++e, offset += step * stride) {
          chunks[p].at[e] = padded[min(offset, last)];
        }
      }
    }
    // A loop over bits lets the threads at both ends of a row take their turn together.
    for (unsigned rest = bordering; rest != 0; rest &= rest - 1) {
      const int at = __ffs(rest) - 1;
      const Sum<S> sum = sum_sides(columns, column(at), padded, source);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (e == at) sums[e] += sum;
      }
    }
#pragma unroll
    for (int e = 0; e < kCount; ++e) sums[e] += to_sum(chunks[e / kWidth].at[e % kWidth]);
  }

  const Unsigned<I> target = row * length;
  if (rows.packed_stores) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      Chunk chunk;
#pragma unroll
      for (int e = 0; e < kWidth; ++e) chunk.at[e] = from_sum<S>(sums[p * kWidth + e]);
      const I i = column(p * kWidth);
      if (i < length) *reinterpret_cast<Chunk*>(plain + (target + i)) = chunk;
    }
  } else {
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      if (column(e) < length) plain[target + column(e)] = from_sum<S>(sums[e]);
    }
  }
}

// The side made of positions [begin, end) of the continued axis.
template <class I>
Side<I> side_of(const PadAxis& axis, Index begin, Index end) {
  if (axis.mode == Mode::kConstant || begin == end) return {};
  const Fold<Index> fold(axis.mode, axis.window);
  const Index width = end - begin;
  return {static_cast<I>(lesser(fold(begin), fold(end - 1))),
          static_cast<I>(fold.slope == 0 ? 1 : width), static_cast<I>(fold.slope == 0 ? width : 1),
          static_cast<I>(axis.before + begin - fold.slope * fold(begin)),
          static_cast<I>(fold.slope)};
}

template <class I>
Axis<I> convert(const PadAxis& axis) {
  return {axis.plain_size, static_cast<I>(axis.before), static_cast<I>(axis.padded_stride),
          side_of<I>(axis, -axis.before, 0),
          side_of<I>(axis, axis.window, axis.padded_size - axis.before)};
}

template <class S, class I>
void run(Context& context, const AdjointCall& call) {
  constexpr Index kWidth = 16 / sizeof(S);
  const PadPlan& plan = call.plan;
  const PadAxis& last = plan.axes[plan.rank - 1];
  Rows<I> rows{};
  rows.outer_rank = plan.rank - 1;
  rows.columns = convert<I>(last);
  rows.threads = ceil_div(last.plain_size, kPacks * kWidth);
  rows.thread_count = count_of(plan, &PadAxis::plain_size) / last.plain_size * rows.threads.value;
  rows.packed_stores = last.plain_size % kWidth == 0 && is_aligned(call.plain, 16);
  rows.packed_loads = rows.packed_stores && last.padded_stride == 1 && last.before % kWidth == 0 &&
                      is_aligned(call.padded, 16);
  for (int a = 0; a < rows.outer_rank; ++a) {
    rows.outer[rows.outer_rank - 1 - a] = convert<I>(plan.axes[a]);
    rows.packed_loads &= plan.axes[a].padded_stride % kWidth == 0;
  }
  launch(context, adjoint_rows_kernel<S, I>, threads_for(rows.thread_count), rows,
         static_cast<const S*>(call.padded), static_cast<S*>(call.plain));
}

}  // namespace

bool can_adjoint_rows(const PadPlan& plan, bool wide) {
  for (int a = 0; a < plan.rank; ++a) {
    const PadAxis& axis = plan.axes[a];
    const bool crops = axis.before < 0 || axis.window < axis.plain_size ||
                       axis.before + axis.window > axis.padded_size;
    if (crops) return false;
  }
  return plan.rank - 1 <= kMaxOuterAxes && is_simple(plan, PadDirection::kAdjoint, wide);
}

void adjoint_rows(Context& context, const AdjointCall& call, bool wide) {
  with_number(call.number, [&](auto zero) {
    using S = decltype(zero);
    wide ? run<S, int64_t>(context, call) : run<S, int32_t>(context, call);
  });
}

}  // namespace tpe::cuda
