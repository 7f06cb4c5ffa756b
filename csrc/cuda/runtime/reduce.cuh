// Long sums in a fixed order: over the threads of a block, and then over blocks.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/numbers.cuh"

namespace tpe::cuda {

// How many ways to split sums of `length` steps, so that `blocks` blocks become enough for a large
// GPU and each still has `least` steps. It ignores the GPU at hand, so results do not depend on it.
inline Index splits_for(Index blocks, Index length, Index least) {
  constexpr Index kEnoughBlocks = 1024;
  return greater(lesser(kEnoughBlocks / blocks, length / least), 1);
}

// Shares out `items` sums of `length` terms. Each sum has `lanes` threads in each of `splits`
// blocks. A warp runs along the terms or along the items, whichever are adjacent in memory.
struct Teams {
  int lanes, lane_step, members, member_step;
  Index blocks, splits;

  Teams(Index items, Index length, bool along_terms) {
    constexpr Index kLeastTerms = 8;  // For each thread, to outweigh `reduce`.
    members = along_terms ? kThreads / 32 : 32;
    while (members / 2 >= items) members /= 2;
    while (members < kThreads && kThreads / members >= 2 * length) members *= 2;
    lanes = kThreads / members;
    lane_step = along_terms ? 1 : members;
    member_step = along_terms ? lanes : 1;
    blocks = ceil_div(items, members);
    splits = splits_for(blocks, length, kLeastTerms * lanes);
  }

  template <class T, int kCount>
  Grid grid() const {
    return {blocks, splits, sizeof(T[kCount][kThreads])};
  }

  __device__ int lane() const { return threadIdx.x / lane_step & (lanes - 1); }
  // May lie past the last item.
  __device__ Index item() const {
    return static_cast<Index>(blockIdx.x) * members + (threadIdx.x / member_step & (members - 1));
  }
  __device__ int first_term() const { return blockIdx.y * lanes + lane(); }
  __device__ int term_step() const { return gridDim.y * lanes; }

  // Every thread of the block must call this. Returns true in the one that gets its item's totals.
  template <class T, int kCount>
  __device__ bool reduce(T (&sums)[kCount]) const {
    auto* slots = shared<T[kThreads]>();
    const int mine = lane();
    for (int half = lanes / 2; half > 0; half /= 2) {
      // Each round writes slots that no earlier round used, so one barrier is enough.
      if (within(mine - half, half)) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) slots[i][threadIdx.x] = sums[i];
      }
      __syncthreads();
      if (mine < half) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) sums[i] += slots[i][threadIdx.x + half * lane_step];
      }
    }
    return mine == 0;
  }
};

// Where a kernel puts its sums: in the dense output, or in its split's unrounded copy of that.
template <class S>
struct Output {
  S* data;
  Sum<S>* partials;
  Index count;

  __device__ void put(Index offset, Sum<S> sum) const {
    if (partials) {
      partials[blockIdx.y * count + offset] = sum;
    } else {
      data[offset] = from_sum<S>(sum);
    }
  }
};

void add_partials(Context& context, Number number, const void* partials, Index splits, Index count,
                  void* output);

// Calls `run(Output<S>)`, which must put every element in every split, then adds the splits.
template <class S, class F>
void with_output(Context& context, Number number, void* data, Index count, Index splits, F&& run) {
  void* partials = splits > 1 ? context.workspace(splits * count * sizeof(Sum<S>)) : nullptr;
  run(Output<S>{static_cast<S*>(data), static_cast<Sum<S>*>(partials), count});
  if (partials) add_partials(context, number, partials, splits, count, data);
}

}  // namespace tpe::cuda
