// Blocks of positions and channels pass through a tile, by the kernels that stage a convolution.
#include "cpu/network/relayout.h"

#include "cpu/runtime/instruction_set.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace tpe::cpu {

void relayout(const Value& value, bool to_channels_last, void* result, const void* source) {
  constexpr Index kPositions = 128, kChannels = 32;
  const Index channels = value.channels(), positions = value.positions();
  const Index blocks = ceil_div(positions, kPositions);
  const DtypeKernels& kernels = dtype_kernels(value.number);
  Index places[kPositions];
  for (Index p = 0; p < kPositions; ++p) places[p] = p * kChannels;
  const auto copy_block = [&](Index sample, Index first, char* tile) {
    for (Index c = 0; c < channels; c += kChannels) {
      const Index count = lesser(positions - first, kPositions),
                  start = sample * channels * positions;
      const Run pixels{start + first * channels + c, count},
          planes{start + c * positions + first, count};
      const PixelCopy last{&pixels, 1, places, channels, 1, lesser(channels - c, kChannels)};
      const PixelCopy planar{&planes, 1, places, 1, positions, last.channels};
      kernels.read_pixels(to_channels_last ? planar : last, source, tile);
      kernels.write_pixels(to_channels_last ? last : planar, result, tile);
    }
  };
  parallel_workers(value.layout.sizes[0] * blocks, threads_for(value.bytes() / 4.0), 1, [&] {
    return [&, tile = Scratch<char>(kPositions * kChannels * sum_size(value.number))](Index task,
                                                                                      Index end) {
      for (; task < end; ++task) copy_block(task / blocks, task % blocks * kPositions, tile.get());
    };
  });
}

}  // namespace tpe::cpu
