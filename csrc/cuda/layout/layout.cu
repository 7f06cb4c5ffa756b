// A block moves 128 positions of 128 bytes of channels through shared memory. On the contiguous
// side a warp runs along the positions, and on the other each thread moves packs of 16 bytes.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/gather.h"
#include "cuda/layout/layout.h"
#include "cuda/runtime/launch.cuh"

namespace tpe::cuda {
namespace {

constexpr int kPositions = 128, kPacks = 8, kPacksPerThread = kPositions * kPacks / kThreads;
// One more pack in each row spreads a column over the banks.
constexpr int kPitch = kPacks + 1;

struct Transpose {
  Divider<int> pack_blocks;
  int packs, positions;  // The positions are those of all samples.

  Transpose(Number number, const Indices& sizes) : packs(sizes[1] * size_of(number) / 16) {
    pack_blocks = ceil_div(packs, kPacks);
    positions = sizes[0];
    for (size_t a = 2; a < sizes.size(); ++a) positions *= sizes[a];
  }

  Grid grid() const {
    return {pack_blocks.value * ceil_div(positions, kPositions), 1,
            sizeof(uint4[kPositions][kPitch])};
  }
};

// An entry of the block's tile. Each thread has `kPacksPerThread` of them on either side.
struct Entry {
  int position, pack, slot;
  bool exists;

  __device__ Entry(const Transpose& transpose, int i, bool along_positions) {
    const int index = threadIdx.x + i * kThreads;
    const int row = along_positions ? threadIdx.x % kPositions : index / kPacks;
    const int column = along_positions ? index / kPositions : index % kPacks;
    int block = blockIdx.x;
    pack = transpose.pack_blocks.pop(block) * kPacks + column;
    position = block * kPositions + row;
    slot = row * kPitch + column;
    exists = position < transpose.positions && pack < transpose.packs;
  }
};

struct Padding {
  Reader axes[kGatherAxes];
  Divider<int> sizes[kGatherAxes];
  int before[kGatherAxes], channel_stride;
};

template <class Unit>
__global__ void __launch_bounds__(kThreads, 4)
    to_last_kernel(const Transpose transpose, const __grid_constant__ Padding padding,
                   const Unit* __restrict__ from, uint4* __restrict__ to) {
  constexpr int kLanes = 16 / sizeof(Unit);
  int rest = Entry(transpose, 0, true).position, offset = 0;
#pragma unroll
  for (int a = kLastAxis; a >= 0; --a) {
    offset = joined(offset, padding.axes[a].offset(padding.sizes[a].pop(rest) - padding.before[a]));
  }
  Pack<Unit, kLanes> packs[kPacksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const Entry entry(transpose, i, true);
#pragma unroll
    for (int c = 0; c < kLanes; ++c) {
      if (entry.exists && offset >= 0) {
        packs[i].at[c] = from[offset + (entry.pack * kLanes + c) * padding.channel_stride];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    shared<Pack<Unit, kLanes>>()[Entry(transpose, i, true).slot] = packs[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const Entry entry(transpose, i, false);
    if (entry.exists)
      to[entry.position * transpose.packs + entry.pack] = shared<uint4>()[entry.slot];
  }
}

template <class S>
__global__ void __launch_bounds__(kThreads, 4)
    to_first_kernel(const Transpose transpose, const Divider<int> plane,
                    const uint4* __restrict__ from, const __grid_constant__ Writer<S> writer) {
  constexpr int kLanes = 16 / sizeof(S);
  uint4 packs[kPacksPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i) {
    const Entry entry(transpose, i, false);
    if (entry.exists) packs[i] = from[entry.position * transpose.packs + entry.pack];
  }
#pragma unroll
  for (int i = 0; i < kPacksPerThread; ++i)
    shared<uint4>()[Entry(transpose, i, false).slot] = packs[i];
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < kPacksPerThread; ++i) {
    const Entry entry(transpose, i, true);
    if (!entry.exists) return;
    const auto pack = shared<Pack<S, kLanes>>()[entry.slot];
    int sample = entry.position;
    const int position = plane.pop(sample), first = entry.pack * kLanes;
    const int offset = (sample * transpose.packs * kLanes + first) * plane.value + position;
#pragma unroll
    for (int c = 0; c < kLanes; ++c) {
      writer.put(offset + c * plane.value, writer.affine(first + c),
                 Pack<float, 1>{{to_sum(pack.at[c])}});
    }
  }
}

// How the padded tensor sees spatial axis `a`, counted from the last.
Window padded_window(const Layout& layout, const Indices& widths, const Indices& modes, size_t a) {
  const Index size = layout.sizes.rbegin()[a], stride = size > 1 ? layout.strides.rbegin()[a] : 0;
  if (widths.empty()) return {0, size, size, stride, Mode::kConstant};
  return {-widths[2 * a], size + widths[2 * a + 1], size, stride, static_cast<Mode>(modes[a])};
}

Indices padded_sizes(const Layout& layout, const Indices& widths) {
  Indices sizes = layout.sizes;
  for (size_t i = 0; i < widths.size(); ++i) sizes.rbegin()[i / 2] += widths[i];
  return sizes;
}

}  // namespace

bool can_change_layout(Number number, const Indices& sizes) {
  double count = 1;
  for (Index size : sizes) count *= size;
  return number != Number::kFloat64 && sizes.size() <= 2 + kVolumeAxes &&
         sizes[1] * size_of(number) % 16 == 0 && count < kMaxCount32;
}

bool can_pad_to_channels_last(Number number, const Layout& layout, const Indices& widths,
                              const Indices& modes) {
  double span = 0;
  for (Index a = 0; a < layout.rank(); ++a) span += (layout.sizes[a] - 1.0) * layout.strides[a];
  for (size_t a = 0; a + 2 < layout.sizes.size(); ++a) {
    const Window window = padded_window(layout, widths, modes, a);
    if (window.begin > 0 || window.end < window.size ||
        window.end - window.begin >= kMaxCoordinate32 ||
        !folds_once(window.mode, window.size, window.begin, window.end)) {
      return false;
    }
  }
  return span < kMaxCount32 && can_change_layout(number, padded_sizes(layout, widths));
}

void pad_to_channels_last(Context& context, Number number, const Layout& layout,
                          const Indices& widths, const Indices& modes, const void* from, void* to) {
  const Index batch = layout.sizes[0];
  Padding padding;
  padding.channel_stride = layout.strides[1];
  for (int a = 0; a < kGatherAxes; ++a) {
    Window window{0, 1, 1, 0, Mode::kConstant};
    if (a == 0) window = {0, batch, batch, batch > 1 ? layout.strides[0] : 0, Mode::kConstant};
    if (a > 0 && kLastAxis - a < layout.rank() - 2) {
      window = padded_window(layout, widths, modes, kLastAxis - a);
    }
    padding.sizes[a] = window.end - window.begin;
    padding.before[a] = -window.begin;
    if (window.mode == Mode::kConstant) window.begin = 0, window.end = window.size;
    padding.axes[a] = window;
  }
  const Transpose transpose(number, padded_sizes(layout, widths));
  const auto run = [&](auto unit) {
    using Unit = decltype(unit);
    launch(context, to_last_kernel<Unit>, transpose.grid(), transpose, padding,
           static_cast<const Unit*>(from), static_cast<uint4*>(to));
  };
  number == Number::kFloat32 ? run(uint32_t{}) : run(uint16_t{});
}

void to_channels_first(Context& context, const Indices& sizes, const void* from,
                       const ConvPlan& plan, const ConvData& data) {
  const Transpose transpose(plan.number, sizes);
  with_narrow_number(plan.number, [&](auto zero) {
    using S = decltype(zero);
    launch(context, to_first_kernel<S>, transpose.grid(), transpose,
           Divider<int>(transpose.positions / sizes[0]), static_cast<const uint4*>(from),
           Writer<S>(plan, data));
  });
}

}  // namespace tpe::cuda
