// Dense layers on tensor cores, for tensors whose positions are adjacent, as contiguous ones' are.
// The gather of conv/gather.h is the matrix product
//
//   target[channel and phase, q] = sum of w[channel and phase, k] * source[q, k]
//
// in which k runs over the source's channels and the taps of a phase.
//
// 1. One kernel packs the weight in the order in which the steps read it.
// 2. In a step, a block stages a box of the source as [pack of channels][slot], through the
// boundary
//    mode. A tap is then only a shift of the slot, so one box serves up to 12 slices, each of them
//    one tap of one chunk. The next step's loads are in flight while this one is multiplied.
// 3. The sums pass through shared memory, so that the phases interleave and rows leave whole.
//
// Absent terms are multiplied as zeros, which an infinity turns into NaN. So a sum that comes out
// as NaN is made again from its live terms.
#include "cuda/arch/ptx.cuh"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/implicit_gemm/tiling.h"
#include "cuda/runtime/launch.cuh"

namespace tpe::cuda {
namespace {

template <class S>
constexpr int kLanes = sizeof(uint4) / sizeof(S);

// The bits of a pack's channels, in a register each, so that no load has to wait for another.
template <class S>
struct Loaded {
  using Bits = std::conditional_t<sizeof(S) == 2, uint16_t, uint32_t>;
  uint32_t at[kLanes<S>];

  // The channels from `live` on are zeros.
  __device__ void load(const S* __restrict__ data, uint32_t offset, uint32_t stride, int live) {
    const Bits* from = reinterpret_cast<const Bits*>(data) + offset;
#pragma unroll
    for (int c = 0; c < kLanes<S>; ++c, from += stride) at[c] = c < live ? *from : 0;
  }

  __device__ uint32_t word(int i) const {
    if constexpr (sizeof(S) == 2) {
      return at[2 * i] | at[2 * i + 1] << 16;
    } else {
      return arch::round_to_tf32(__uint_as_float(at[i]));
    }
  }
  __device__ uint4 pack() const { return {word(0), word(1), word(2), word(3)}; }
};

// Splits a line's number into its phases, and returns its channel within the group.
__device__ int split_line(const Gather& gather, int line, int (&phases)[kGatherAxes]) {
  phases[0] = 0;
  phases[2] = gather.axes[2].phases.pop(line);
  phases[1] = gather.axes[1].phases.pop(line);
  return line;
}

// To [group][block of rows][step][slice][half of the chunk][row].
template <class S>
__global__ void __launch_bounds__(kThreads)
    pack_kernel(const __grid_constant__ GemmTiling tiling, const S* __restrict__ w,
                uint4* __restrict__ packed) {
  const Gather& gather = tiling.gather;
  const int index = thread_index<int>();
  if (index >= tiling.packed_packs) return;
  int rest = index, phases[kGatherAxes];
  int row = tiling.rows.pop(rest);
  const int half = rest % 2;
  rest /= 2;
  int slice = tiling.slices.pop(rest);
  const int step = tiling.steps.pop(rest), block = tiling.row_blocks.pop(rest);
  phases[kLastAxis] = gather.axes[kLastAxis].phases.pop(row);
  const int line = block * tiling.block_lines + row, channel = split_line(gather, line, phases);
  int offset = row < tiling.block_lines && line < tiling.lines
                   ? rest * gather.w_group_stride + channel * gather.w_target_stride
                   : -1;
  int pass = step / tiling.pass_steps;
#pragma unroll
  for (int a = kLastAxis; a > 0; --a) {
    const int j = tiling.passes[a].pop(pass) * tiling.taps[a].value + tiling.taps[a].pop(slice);
    offset = joined(offset, gather.axes[a].w_offset(phases[a], j));
  }
  const int first = (2 * (step % tiling.pass_steps * tiling.chunks + slice) + half) * kLanes<S>;
  const uint32_t stride = gather.w_source_stride;
  Loaded<S> loaded;
  loaded.load(w, offset + first * stride, stride, offset < 0 ? 0 : gather.sources - first);
  packed[index] = loaded.pack();
}

// Blocks that read the same box are neighbours in the grid.
struct Block {
  int row_block, group, first[kGatherAxes];  // `first` is the tile's first q.

  __device__ explicit Block(const GemmTiling& tiling) {
    int rest = blockIdx.x;
    row_block = tiling.row_blocks.pop(rest);
    group = tiling.groups.pop(rest);
#pragma unroll
    for (int a = kLastAxis; a >= 0; --a) {
      first[a] = tiling.box[a].tiles.pop(rest) * tiling.box[a].tile.value;
    }
  }
};

// Notes where the position of each of this thread's packs is in the source. No other thread reads
// these, which are in shared memory only to spare registers.
__device__ void locate_packs(const GemmTiling& tiling, int pass, int* offsets) {
  const Gather& gather = tiling.gather;
  const Block block(tiling);
#pragma unroll 1
  for (int pack = threadIdx.x; pack < tiling.packs; pack += kThreads) {
    int slot = pack, rest = pass;
    int offset = block.group * gather.sources * gather.source_channel_stride;
#pragma unroll
    for (int a = kLastAxis; a >= 0; --a) {
      const BoxAxis& box = tiling.box[a];
      const int j = tiling.passes[a].pop(rest) * tiling.taps[a].value;
      offset =
          joined(offset, box.source_offset(gather.axes[a], block.first[a], j, box.slots.pop(slot)));
    }
    offsets[pack] = offset;
  }
}

// The slot that a column reads through the first tap. Columns past the tile are never stored.
__device__ int slot_of_column(const GemmTiling& tiling, int column) {
  int slot = 0, pitch = 1;
#pragma unroll
  for (int a = kLastAxis; a >= 0; --a) {
    slot += tiling.box[a].tile.pop(column) * pitch;
    pitch *= tiling.box[a].slots.value;
  }
  return slot;
}

// A warp has `kTiles` products of 16 rows, for each of four products of 8 columns.
template <class S, int kTiles>
__device__ void multiply(const GemmTiling& tiling, const uint4* weights, const uint4* box,
                         const int (&slots)[2], float (&sums)[kTiles][4][4]) {
#pragma unroll 1
  for (int slice = 0; slice < tiling.slices.value; ++slice, weights += 2 * tiling.rows.value) {
    uint32_t b[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      arch::load_matrices(b[i], box + tiling.slice_slots[slice] + slots[i]);
#pragma unroll
    for (int m = 0; m < kTiles; ++m) {
      uint32_t a[4];
      arch::load_matrices(a, weights + 16 * m);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        arch::multiply_add<S>(sums[m][n], a, b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
}

// One sum over its live terms alone. It stops at a NaN, so a tensor full of them costs little.
template <class S>
__device__ float live_sum(const Gather& gather, const S* source, const S* w, int group, int line,
                          int last_phase, const int (&q)[kGatherAxes]) {
  int phases[kGatherAxes];
  phases[kLastAxis] = last_phase;
  w += group * gather.w_group_stride + split_line(gather, line, phases) * gather.w_target_stride;
  source += group * gather.sources * gather.source_channel_stride;
  const int taps = gather.axes[1].taps * gather.axes[2].taps * gather.axes[3].taps;
  float sum = 0;
#pragma unroll 1
  for (int tap = 0; tap < taps && sum == sum; ++tap) {
    int rest = tap, source_offset = 0, w_offset = 0;
#pragma unroll
    for (int a = kLastAxis; a >= 0; --a) {
      const GatherAxis& axis = gather.axes[a];
      const int j = a > 0 ? rest % axis.taps : 0;
      rest = a > 0 ? rest / axis.taps : 0;
      const int position = axis.origin + q[a] * axis.scale.value + j * axis.step;
      source_offset = joined(source_offset, axis.source.offset(position));
      w_offset = joined(w_offset, axis.w_offset(phases[a], j));
    }
    if ((source_offset | w_offset) < 0) continue;
#pragma unroll 1
    for (int c = 0; c < gather.sources && sum == sum; ++c) {
      sum += to_sum(source[source_offset + c * gather.source_channel_stride]) *
             to_sum(w[w_offset + c * gather.w_source_stride]);
    }
  }
  return sum;
}

// Calls `visit(sums, offset, line, number of the line, last phase, q)` for this thread's share of
// the results that lie in the target, `kWidth` at a time. A warp runs along the target's last axis.
template <int kWidth, class F>
__device__ void each_result(const GemmTiling& tiling, const Block& block, F visit) {
  const GatherAxis* axes = tiling.gather.axes;
  const int phases = axes[kLastAxis].phases.value, pitch = tiling.columns + kResultSkew;
  const int across = tiling.columns / kWidth, first_line = block.row_block * tiling.block_lines;
  const int lines = min(tiling.block_lines, tiling.lines - first_line);
#pragma unroll 1
  for (int u = threadIdx.x % across * kWidth; u < tiling.positions * phases; u += tiling.columns) {
    int column = u, q[kGatherAxes], at[kGatherAxes];
    const int phase = axes[kLastAxis].phases.pop(column);
    uint32_t offset = 0;  // It may wrap around where the result is not in the target.
#pragma unroll
    for (int a = kLastAxis, rest = column; a >= 0; --a) {
      q[a] = block.first[a] + tiling.box[a].tile.pop(rest);
      at[a] = q[a] * axes[a].phases.value - axes[a].shift + (a == kLastAxis ? phase : 0);
      offset += static_cast<uint32_t>(at[a]) * axes[a].target_stride;
    }
    if (at[0] >= axes[0].size || !within(at[kLastAxis], axes[kLastAxis].size)) continue;
#pragma unroll 2
    for (int l = threadIdx.x / across; l < lines; l += kThreads / across) {
      const Line line = shared<Line>(tiling.lines_at)[l];
      if (within(at[1] + line.phases[0], axes[1].size) &&
          within(at[2] + line.phases[1], axes[2].size)) {
        float* sums = shared<float>() + (l * phases + phase) * pitch + column;
        visit(*reinterpret_cast<Pack<float, kWidth>*>(sums), offset + line.offset, line,
              first_line + l, phase, q);
      }
    }
  }
}

template <class S>
__device__ Line line_of(const GemmTiling& tiling, const Writer<S>& writer, int group, int number) {
  const Gather& gather = tiling.gather;
  int phases[kGatherAxes];
  const int channel = group * gather.targets + split_line(gather, number, phases);
  const Affine affine = writer.affine(channel);
  const uint32_t offset = channel * gather.target_channel_stride +
                          static_cast<uint32_t>(phases[1]) * gather.axes[1].target_stride +
                          static_cast<uint32_t>(phases[2]) * gather.axes[2].target_stride;
  return {static_cast<int>(offset),
          {static_cast<uint16_t>(phases[1]), static_cast<uint16_t>(phases[2])},
          affine.factor,
          affine.addend};
}

// Two resident blocks leave each thread 128 registers.
template <class S, int kTiles>
__global__ void __launch_bounds__(kThreads, 2)
    implicit_gemm_kernel(const __grid_constant__ GemmTiling tiling, const S* __restrict__ source,
                         const S* __restrict__ w, const uint4* __restrict__ packed,
                         const __grid_constant__ Writer<S> writer, bool stores_packs) {
  const Gather& gather = tiling.gather;
  const int thread = threadIdx.x, lane = thread % 32;
  const int first_column = thread / 32 * kWarpColumns & (tiling.columns - 1);
  const int first_row = thread / tiling.columns * 16 * kTiles;
  // The rows that this lane names to `load_matrices`, in the order of `multiply_add`'s registers.
  const int weight_row = lane / 16 * tiling.rows.value + first_row + lane % 16;
  int slots[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    slots[i] = lane / 8 % 2 * tiling.slots.value +
               slot_of_column(tiling, first_column + 16 * i + lane / 16 * 8 + lane % 8);
  }
  {
    const Block block(tiling);
    packed += (block.group * tiling.row_blocks.value + block.row_block) * tiling.steps.value *
              tiling.weight_packs;
  }

  int* const offsets = shared<int>(tiling.offsets_at);
  const int step_packs = tiling.weight_packs + tiling.packs;
  const uint32_t stride = gather.source_channel_stride;
  float sums[kTiles][4][4] = {};
  // Round `step` fetches that step into one half of shared memory, and multiplies the other half.
#pragma unroll 1
  for (int step = 0, pass = 0, within_pass = 0; step <= tiling.steps.value; ++step) {
    uint4* const next = shared<uint4>() + step % 2 * step_packs;
    const int packs = step < tiling.steps.value ? tiling.packs : 0;
    Loaded<S> loaded[kPacksPerThread];
    if (packs > 0) {
#pragma unroll 1
      for (int i = thread; i < tiling.weight_packs; i += kThreads) {
        arch::copy_async(next + i, packed + (step * tiling.weight_packs + i));
      }
      if (within_pass == 0) locate_packs(tiling, pass++, offsets);
    }
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      int pack = thread + i * kThreads;
      const int offset = pack < packs ? offsets[pack] : -1;
      tiling.slots.pop(pack);
      const int first = (2 * within_pass * tiling.chunks + pack) * kLanes<S>;
      loaded[i].load(source, offset + first * stride, stride,
                     offset < 0 ? 0 : gather.sources - first);
    }
    if (++within_pass == tiling.pass_steps) within_pass = 0;
    if (step > 0) {
      const uint4* const ready = shared<uint4>() + (1 - step % 2) * step_packs;
      multiply<S>(tiling, ready + weight_row, ready + tiling.weight_packs, slots, sums);
    }
#pragma unroll
    for (int i = 0; i < kPacksPerThread; ++i) {
      const int pack = thread + i * kThreads;
      if (pack < packs) next[tiling.weight_packs + pack] = loaded[i].pack();
    }
    arch::wait_for_copies();
    __syncthreads();  // One half is written, and the other is used up.
  }

  const int pitch = tiling.columns + kResultSkew;
  float* const corner =
      shared<float>() + (first_row + lane / 4) * pitch + first_column + lane % 4 * 2;
  bool has_nan = false;
#pragma unroll
  for (int m = 0; m < 2 * kTiles; ++m) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const Pack<float, 2> pair{{sums[m / 2][n][m % 2 * 2], sums[m / 2][n][m % 2 * 2 + 1]}};
      *reinterpret_cast<Pack<float, 2>*>(corner + 8 * m * pitch + 8 * n) = pair;
      has_nan |= pair.at[0] != pair.at[0] || pair.at[1] != pair.at[1];
    }
  }
  const Block block(tiling);
  const int line = block.row_block * tiling.block_lines + thread;
  if (thread < tiling.block_lines && line < tiling.lines) {
    shared<Line>(tiling.lines_at)[thread] = line_of(tiling, writer, block.group, line);
  }
  if (__syncthreads_or(has_nan)) {  // The results and their lines are written.
    each_result<1>(tiling, block, [&](auto& sum, int, Line, int number, int phase, const auto& q) {
      if (sum.at[0] != sum.at[0])
        sum.at[0] = live_sum(gather, source, w, block.group, number, phase, q);
    });
    __syncthreads();  // Other threads may store these.
  }
  const auto store = [&](auto& results, int offset, Line own, int, int, const auto&) {
    writer.put(offset, {own.factor, own.addend}, results);
  };
  if (stores_packs) {
    each_result<kStoreWidth>(tiling, block, store);
  } else {
    each_result<1>(tiling, block, store);
  }
}

template <class S>
void run(Context& context, const GemmTiling& tiling, const void* source, const void* weight,
         const Writer<S>& writer) {
  const S* const w = static_cast<const S*>(weight);
  auto* const packed = static_cast<uint4*>(context.workspace(tiling.packed_packs * sizeof(uint4)));
  launch(context, pack_kernel<S>, threads_for(tiling.packed_packs), tiling, w, packed);
  const bool is_tall = tiling.rows.value * tiling.columns == 64 * kThreads;
  launch(context, is_tall ? implicit_gemm_kernel<S, 4> : implicit_gemm_kernel<S, 2>,
         {tiling.blocks, 1, static_cast<size_t>(tiling.shared_bytes)}, tiling,
         static_cast<const S*>(source), w, packed, writer,
         tiling.has_whole_rows && writer.can_store_packs());
}

}  // namespace

std::optional<Schedule> schedule_implicit_gemm(const ConvPlan& plan, int rows, int columns) {
  const std::optional<GemmTiling> tiling = tile_gemm(plan, rows, columns);
  if (!tiling) return {};
  return Schedule{kLaunchSeconds + launch_seconds(tiling->blocks, tiling->instructions()),
                  [plan, tiling = *tiling](Context& context, const ConvData& data) {
                    with_narrow_number(plan.number, [&](auto zero) {
                      run(context, tiling, read_by(plan.target, data), data.w,
                          Writer<decltype(zero)>(plan, data));
                    });
                  }};
}

}  // namespace tpe::cuda
