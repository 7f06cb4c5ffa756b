// Padding at the speed of a copy. The output is cut into aligned chunks of 16 bytes, whatever its
// row length, so every store is a full one. A chunk lies in at most two rows; a thread finds both,
// and then maps its elements without a branch, since nearly every warp holds some row's border.
#include "cuda/pad/pad.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/numbers.cuh"

namespace tpe::cuda {
namespace {

constexpr int kMaxOuterAxes = 4;
constexpr int kChunks = 2;  // For each thread, so that enough loads are in flight.

template <class I>
struct Axis {
  Divider<I> size;
  Fold<I> fold;
  I before, stride;
};

// A row is the innermost axis. If that is unpadded, as the channels of an RGB image are, it is
// the `depth` of a pixel, and a row takes in the next axis too.
template <class I>
struct Rows {
  int outer_rank;
  Axis<I> outer[kMaxOuterAxes];  // Innermost first.
  Axis<I> columns;
  Divider<I> length, depth;
  I depth_stride, count, span;
  // Elements [copy_begin, copy_end) of a row are adjacent in the input, from `copy_shift` further.
  I copy_begin, copy_end, copy_shift;
};

// The offset of a row in the input, or -1 if it holds the constant. Rows past the end wrap around.
template <class I>
__device__ I find_row(const Rows<I>& rows, I row) {
  I offset = 0, signs = 0;
#pragma unroll
  for (int a = 0; a < kMaxOuterAxes; ++a) {
    if (a == rows.outer_rank) break;
    const Axis<I>& axis = rows.outer[a];
    const I source = axis.fold(axis.size.pop(row) - axis.before);
    signs |= source;
    offset += source * axis.stride;
  }
  return signs < 0 ? -1 : offset;
}

// Reads 16 bytes at any address as five aligned words, which reach up to 4 bytes to either side.
__device__ uint4 load_shifted(const void* address) {
  const unsigned skew = reinterpret_cast<uintptr_t>(address) % 4;
  const auto* words = reinterpret_cast<const uint32_t*>(static_cast<const char*>(address) - skew);
  const uint32_t a = words[0], b = words[1], c = words[2], d = words[3], e = words[4];
  return {__funnelshift_r(a, b, 8 * skew), __funnelshift_r(b, c, 8 * skew),
          __funnelshift_r(c, d, 8 * skew), __funnelshift_r(d, e, 8 * skew)};
}

template <class Unit, bool kDeep, class I>
__device__ uint4 load_chunk(const Rows<I>& rows, Unit fill, const Unit* __restrict__ plain,
                            I index) {
  constexpr int kWidth = 16 / sizeof(Unit);
  I row = index;
  const I first = rows.length.pop(row), here = find_row(rows, row);
  if constexpr (sizeof(Unit) < 4) {
    if (here >= 0 && first >= rows.copy_begin && first + kWidth <= rows.copy_end) {
      const I offset = here + (first + rows.copy_shift);
      if (offset >= 4 && offset + kWidth + 4 <= rows.span) return load_shifted(plain + offset);
    }
  }
  const I next = kWidth > 1 && first + kWidth > rows.length.value ? find_row(rows, row + 1) : here;
  Pack<Unit, kWidth> pack;
#pragma unroll
  for (int e = 0; e < kWidth; ++e) {
    const bool wraps = e > 0 && first + e >= rows.length.value;
    const I start = wraps ? next : here;
    I column = first + e - (wraps ? rows.length.value : 0);
    const I inner = kDeep ? rows.depth.pop(column) * rows.depth_stride : 0;
    const I source = rows.columns.fold(column - rows.columns.before);
    pack.at[e] = fill;
    const I offset = start + source * rows.columns.stride + inner;
    if ((start | source) >= 0) pack.at[e] = plain[offset];
  }
  uint4 chunk;
  memcpy(&chunk, &pack, sizeof chunk);
  return chunk;
}

template <class Unit, bool kDeep, class I>
__global__ void __launch_bounds__(kThreads)
    pad_rows_kernel(const __grid_constant__ Rows<I> rows, const Unit fill,
                    const Unit* __restrict__ plain, Unit* __restrict__ padded) {
  constexpr int kWidth = 16 / sizeof(Unit), kStep = kThreads * kWidth;
  const I first = static_cast<I>(blockIdx.x) * (kChunks * kStep) + threadIdx.x * kWidth;
  uint4 chunks[kChunks];
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    chunks[c] = load_chunk<Unit, kDeep, I>(rows, fill, plain, first + c * kStep);
  }
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    const I start = first + c * kStep;
    if (start + kWidth <= rows.count) {
      *reinterpret_cast<uint4*>(padded + start) = chunks[c];
    } else if (start < rows.count) {
      Pack<Unit, kWidth> pack;
      memcpy(&pack, &chunks[c], sizeof pack);
#pragma unroll
      for (int e = 0; e < kWidth - 1; ++e) {
        if (start + e < rows.count) padded[start + e] = pack.at[e];
      }
    }
  }
}

bool is_deep(const PadPlan& plan) { return plan.rank > 1 && plan.axes[plan.rank - 1].unpadded(); }

Index row_length(const PadPlan& plan) {
  return plan.axes[plan.rank - 1].padded_size *
         (is_deep(plan) ? plan.axes[plan.rank - 2].padded_size : 1);
}

// Treats neighbours along an unpadded innermost axis as one element, for as long as alignment lets
// it. Channels-last tensors mostly end with elements of 16 bytes.
PadCall widened(PadCall call) {
  PadPlan& plan = call.plan;
  PadAxis& last = plan.axes[plan.rank - 1];
  while (call.element_size < 16 && last.unpadded() && last.plain_stride == 1 &&
         last.plain_size % 2 == 0 && is_aligned(call.plain, 2 * call.element_size)) {
    for (int a = 0; a + 1 < plan.rank; ++a) {
      if (plan.axes[a].plain_stride % 2 != 0) return call;
    }
    for (int a = 0; a + 1 < plan.rank; ++a) plan.axes[a].plain_stride /= 2;
    last.plain_size = last.padded_size = last.window = last.plain_size / 2;
    call.element_size *= 2;
  }
  return call;
}

template <class Unit, bool kDeep, class I>
void run(Context& context, const PadCall& call) {
  const PadPlan& plan = call.plan;
  const auto convert = [](const PadAxis& axis) {
    return Axis<I>{axis.padded_size,
                   {axis.mode, axis.window},
                   static_cast<I>(axis.before),
                   static_cast<I>(axis.plain_stride)};
  };
  Index skipped = 0;
  for (int a = 0; a < plan.rank; ++a) skipped += plan.axes[a].first * plan.axes[a].plain_stride;

  Rows<I> rows{};
  rows.outer_rank = plan.rank - 1 - is_deep(plan);
  for (int a = 0; a < rows.outer_rank; ++a) {
    rows.outer[a] = convert(plan.axes[rows.outer_rank - 1 - a]);
  }
  const PadAxis &columns = plan.axes[rows.outer_rank], &last = plan.axes[plan.rank - 1];
  const Index depth = is_deep(plan) ? last.plain_size : 1;
  rows.columns = convert(columns);
  rows.length = row_length(plan);
  rows.depth = depth;
  rows.depth_stride = last.plain_stride;
  rows.count = count_of(plan, &PadAxis::padded_size);
  rows.span = read_span(plan, PadDirection::kForward) - skipped;
  const Index begin = greater(columns.before, 0);
  const Index end = lesser(columns.before + columns.window, columns.padded_size);
  if (begin < end && columns.plain_stride == depth && last.plain_stride == 1) {
    rows.copy_begin = begin * depth;
    rows.copy_end = end * depth;
    rows.copy_shift = -columns.before * depth;
  }

  Unit fill;
  std::memcpy(&fill, call.fill.bytes, sizeof fill);
  launch(context, pad_rows_kernel<Unit, kDeep, I>,
         threads_for(ceil_div(rows.count, kChunks * 16 / sizeof(Unit))), rows, fill,
         static_cast<const Unit*>(call.plain) + skipped, static_cast<Unit*>(call.padded));
}

}  // namespace

bool can_pad_rows(const PadPlan& plan, Index element_size, bool wide) {
  return plan.rank - 1 - is_deep(plan) <= kMaxOuterAxes && row_length(plan) * element_size >= 16 &&
         is_simple(plan, PadDirection::kForward, wide);
}

void pad_rows(Context& context, const PadCall& original, bool wide) {
  const PadCall call = widened(original);
  with_unit(call.element_size, [&](auto unit) {
    using Unit = decltype(unit);
    if (wide) return run<Unit, true, int64_t>(context, call);
    if (is_deep(call.plan)) return run<Unit, true, int32_t>(context, call);
    run<Unit, false, int32_t>(context, call);
  });
}

}  // namespace tpe::cuda
