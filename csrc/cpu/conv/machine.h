// What the selector assumes about a processor. Every tuning constant of the convolutions is here.
//
// A cycle is that of one core that does two vector multiply-adds in each. The figures are fitted to
// `python -m benchmarks.algorithms`. None depends on the number of threads, so neither do the
// choice of algorithm and the result.
#pragma once

#include "plan/common.h"

namespace tpe::cpu::machine {

// Memory.
constexpr double kFarByteCycles = 0.2;     // From beyond a core's caches, with the wait not hidden.
constexpr double kMaxTileBytes = 8 << 20;  // No thread's tiles may exceed this.

// Below this a call is over before stock has set a kernel up.
constexpr double kTinyCycles = 30000;
// Packing may add this many times a weight's size in the type of its sums, or a few MiB if more.
constexpr double kPackedGrowth = 2.5, kSmallPackedBytes = 4 << 20;
// With few positions, dead taps are dropped only if that leaves no more than this share.
constexpr double kTrimmedShare = 0.25;
constexpr Index kLeastFrame = 32;  // A stride this long makes frames of a single channel.
// A packed weight is passed over only for a schedule that is clearly faster.
constexpr double kUnpackedShare = 0.9;

// Work in one task, or in two or three, leaves cores idle on any machine.
constexpr double kParallelCycles = 2e5, kOneTaskPenalty = 2, kFewTasksPenalty = 1.25;

namespace gemm {
constexpr double kIssuedPerCycle = 3.5, kLoopInstructions = 3, kLatencyCycles = 4;
constexpr double kSplitLoadCycles = 0.3;  // Extra, for a vector of B that straddles cache lines.
constexpr double kRangeCycles = 4, kCallCycles = 20, kStoreCycles = 1.5;
constexpr Index kIndirectRows = 8, kAdjacentRows = 12;  // The most in a register tile.
}  // namespace gemm

namespace dots {
constexpr double kSumCycles = 0.8, kRangeCycles = 8, kReduceCycles = 5;
}

namespace staging {
constexpr double kShuffleCycles = 3;  // For each vector of a transposition, beside its rounds.
constexpr double kScalarCycles = 3, kStridedCycles = 3;  // For each element.
constexpr double kPixelCycles = 4, kVectorCycles = 2;
constexpr double kPixelLineCycles = 30, kPlanarLineCycles = 60, kPhaseCycles = 8;
// A mirrored or repeated element moves alone: into a planar tile, and into a channels-last one.
constexpr double kPlanarEdgeCycles = 12, kPixelEdgeCycles = 4;
// Starting a line of the last axis costs about as much as moving this many positions.
constexpr double kLinePositions = 64;
}  // namespace staging

namespace direct {
constexpr double kTermCycles = 3, kTapCycles = 12, kPositionCycles = 80, kAxisCycles = 15;
}

namespace bias {
constexpr double kElementCycles = 0.5;
constexpr Index kChannels = 16, kPositions = 512;  // Of a tile.

}  // namespace bias

// The figures for stock are not its mean times. They are fitted to the decision, over 4,400 timed
// passes of seeded and listed layers, with a call that we lose counted far worse than a gain
// forgone.
namespace stock {
// Cycles for each: cycle of the direct sum at the multiplier's full rate, the same without the
// padding, weight, unfolded element, element of x and y, sample of a group, and call.
struct Costs {
  double product, live_product, weight, column, element, matrix, call;
};
// Torch's own kernels unfold each sample for a GEMM, the dilated and transposed ones on one thread.
constexpr Costs kUnfolded{0.9, 0, 2, 8, 2, 5000, 5e4};
constexpr Costs kUnfoldedSerially{0.5, 1, 2, 10, 1.3, 44000, 6.5e4};
constexpr double kUnfoldedElements = 20480;
// oneDNN's kernels. It reorders contiguous tensors, and unfolds what it has no kernel for.
constexpr Costs kToX{1.8, 0, 3.3, 1, 3, 5500, 9e5};
constexpr Costs kToY{1.7, 0, 6, 2, 2, 7000, 1.2e6};
constexpr Costs kToW{1.3, 0, 3.3, 3.5, 1.3, 15000, 1.4e6};
constexpr Costs kChannelsLast{0.2, 1.4, 4.5, 0.1, 0.2, 200, 1.2e6};
constexpr Costs kChannelsLastToW{3, 0, 8, 0.8, 1.3, 10000, 9e5};
constexpr Costs kDepthwise{1.4, 0, 85, 0.08, 4, 40, 1e6};
constexpr Costs kDepthwiseChannelsLast{0, 3.9, 9, 0, 1.8, 0, 5.7e5};
constexpr Costs kDepthwiseToW{1.4, 0, 40, 0.06, 0.5, 0, 3.2e5};
constexpr Costs kGemm{0.7, 0, 4, 3.5, 2, 10000, 3.4e5};
constexpr Index kFewChannels = 8, kDenseChannels = 16;
constexpr double kPadCycles = 1;  // For each element.
// A half type without instructions for it. Those kernels are slow, and some sum in that type.
constexpr double kEmulatedScale = 8;
constexpr double kMatrixCallCycles = 60000;

// What every algorithm of ours pays beside its estimate, and the share of it that a packed weight
// leaves of all but the first.
constexpr double kOurElementCycles = 0.5, kOurChannelCycles = 70, kOurTapCycles = 360;
constexpr double kOurWeightCycles = 0.15, kOurCallCycles = 3.6e5, kPackedShare = 0.5;
}  // namespace stock

namespace splits {
// A weight gradient's partial sums: their total size, and the tasks that they aim for.
constexpr double kPartialBytes = 4 << 20, kTasks = 64;
constexpr double kNeededSlack = 4;  // Splits may be this much shorter where the blocks are too few.
constexpr Index kAddedElements = 1024;  // In one task, when the splits are added up.
}  // namespace splits

namespace winograd {
// Channels that are staged at a time: from planes, and from a channels-last tensor.
constexpr Index kStagedChannels = 16, kStagedPixelChannels = 32;
// A block of weights: its columns on one axis and on two, and the length of its sums. One that is
// transformed on the fly should fit the second-level cache.
constexpr Index kColumns = 64, kNestedColumns = 32, kDepth = 384, kLeastDepth = 64;
constexpr double kOnTheFlyBytes = 320 << 10;
// Weights beyond the first size stream from the shared cache, and beyond the second from memory.
constexpr double kNearWeightBytes = 256 << 10, kMostSharedBytes = 12 << 20;
// A box has enough tiles to pay for fetching or transforming the weights, or more if they fit
// kBoxBytes. It may be kBoxSlack times that rather than be cut again.
constexpr double kLeastTiles = 24, kStreamingTiles = 60, kOnTheFlyTiles = 120, kBoxSlack = 1.15;
constexpr double kBoxBytes = 192 << 10, kMostBoxBytes = 2.5 * (1 << 20);
// A weight gradient's block of sums, its boxes, and the fewest tiles in one of its splits.
constexpr double kGradientBlockBytes = 1200 << 10, kGradientChannels = 128;
constexpr double kGradientTiles = 64, kSplitTiles = 256;

// A transform of one line of vectors: in all, for each term, and for each load or store.
constexpr double kLineCycles = 2, kTermCycles = 0.15, kMoveCycles = 0.8;
constexpr double kTapCycles = 7;          // To transpose one vector of the weight.
constexpr Index kWeightVectorBytes = 32;  // Wider vectors transform a weight no sooner.
constexpr double kScale =
    1.08;  // Its estimates fall further short of its times than the others' do.
constexpr double kSetupCycles = 15000, kBoxCycles = 1000, kProductCycles = 60;
// For each byte of tiles that outgrow about kNearBytes.
constexpr double kNearBytes = 384 << 10, kFarWriteCycles = 0.12, kFarReadCycles = 0.03;
// The share of a far byte's wait that shows, on each pass over weights in the shared cache or in
// memory, and on the first pass.
constexpr double kStreamWait = 0.2, kMemoryWait = 0.6, kColdWait = 0.6;
}  // namespace winograd

namespace polyphase {
// A block of weights, a source tile and the results share the second-level cache.
constexpr Index kWeightBlockBytes = 256 << 10;
constexpr double kTileBytes = 288 << 10, kHeldBytes = 384 << 10;
constexpr double kStreamingTiles = 2, kPlanarTiles = 1.5, kHaloTiles = 8;  // Times kTileBytes.
// Blocks of fewer weights than this do best when their tiles stay in the first-level cache.
constexpr double kLightWeights = 128, kLightTileBytes = 28 << 10;
// The most channels in a block: of results, of a weight gradient's columns, and of the sum.
constexpr Index kResultChannels = 64, kGradientChannels = 128, kDepthChannels = 256;
constexpr Index kLeastGradientRows = 48, kNarrowChannels = 32;
constexpr double kMostPlanes = 128;
constexpr Index kPiecePlanes = 512;  // In all the pieces of a planar source.
// For each piece of a tile, and the share of a far byte's wait that shows on reading them.
constexpr double kPieceCycles = 200, kPieceWait = 0.5;
constexpr double kSplitPositions = 256;  // The fewest in a split of a weight gradient.

constexpr double kSetupCycles = 6000, kStoreCycles = 100, kShiftCycles = 40, kPhaseCycles = 2;
// A planar tile of up to this many planes is loaded from the first-level cache.
constexpr Index kNearPlanes = 32;
constexpr double kNearLoadCycles = 1.2, kFarLoadCycles = 2.5;
// From this many rows on, a planar product's weights leave the first-level cache.
constexpr Index kManyRows = 16;
constexpr double kManyRowsPenalty = 1.15;
// Packing, for each byte: by single elements, by whole transposed blocks, and by blocks that a
// row's taps only part fill (to be divided by the taps). Then for each row.
constexpr double kScalarPackCycles = 0.6, kPackCycles = 0.22, kPartPackCycles = 2.2;
constexpr double kPackRowCycles = 4;
// The share of a far byte's wait that shows: on each pass over the weights, and on the first pass
// over ones that were packed long ago.
constexpr double kStreamWait = 0.4, kColdWait = 0.6;
}  // namespace polyphase

namespace pointwise {
constexpr Index kTileBytes = 192 << 10, kLeastPositions = 64, kMostPositions = 1024;
constexpr Index kBlockChannels = 24;  // Result channels in a task.
// A weight that is read across its rows is slower once it outgrows this.
constexpr double kNearWeightBytes = 160 << 10, kAcrossPenalty = 1.3;
constexpr double kSetupCycles = 4000, kCallCycles = 100;
}  // namespace pointwise

namespace pixel_gemm {
// A block of weights, the next one and a box's source share the second-level cache. A box has
// enough positions to pay for fetching the weights.
constexpr Index kBlockBytes = 144 << 10, kBlockChannels = 256;
constexpr double kBoxBytes = 256 << 10, kLeastPositions = 200, kMostPositions = 1024;
// Results are finished while this many bytes of them are in the first-level cache.
constexpr Index kChunkBytes = 16 << 10, kChunkRows = 24;
// A source of so few channels, as a picture is, may lie in planes.
constexpr Index kMostPlanes = 4;
constexpr double kMostTaps = 1024, kMostDepth = 16384;
constexpr double kSetupCycles = 3000, kPartCycles = 150, kCallCycles = 40, kPositionCycles = 4;
constexpr double kPackCycles = 0.2, kRowCycles = 4;  // For each byte, and for each row of a panel.
constexpr double kNearWeightBytes = 384 << 10, kStreamWait = 0.2;
// Where many taps leave a slice one cache line of each position, the hardware fetches none ahead.
// A source of this size then costs so much for each byte, in each block.
constexpr double kFarSourceBytes = 2 << 20, kSlicedByteCycles = 2;
// The others wait for memory while they stage, and this one does not.
constexpr double kScale = 0.9;
}  // namespace pixel_gemm

namespace depthwise_rows {
// Small enough for the first-level cache, and large enough that little of it is halo.
constexpr double kTileBytes = 32 << 10, kHaloTiles = 32;
constexpr Index kMaxGroupWeights = 4096;
constexpr double kSetupCycles = 5000, kTaskCycles = 150, kLineCycles = 20;
constexpr double kLoadCycles = 1.2, kTapCycles = 2;
}  // namespace depthwise_rows

namespace matrix_vector {
constexpr Index kMostPositions = 16, kBlockChannels = 48;
constexpr double kSetupCycles = 500;
}  // namespace matrix_vector

namespace depthwise_pixels {
// A block of channels keeps its weights in the first-level cache, and a stretch its results.
constexpr Index kBlockBytes = 24 << 10, kBlockChannels = 256, kLeastChannels = 64;
constexpr Index kStretchBytes = 16 << 10, kMostTaps = 4096, kMostClasses = 256;
// A weight gradient adds its running sums to the total after this many lines.
constexpr Index kSummedLines = 64;
constexpr double kSplitLines = 14;  // The fewest in one of its splits.
constexpr double kSetupCycles = 2000, kLineCycles = 100, kStripCycles = 40, kWeightCycles = 0.4;
// For one vector of channels: for each line of a run, column, product, and stored result.
constexpr double kRunCycles = 3, kColumnCycles = 0.4, kProductCycles = 0.5, kStoreCycles = 2;
constexpr double kVectorCycles = 25;  // For each vector of a strip, however short.
constexpr double kPickCycles = 0.4, kScalarPickCycles = 6;  // For each column of a group.
}  // namespace depthwise_pixels

namespace overlap_add {
constexpr Index kPanelBytes = 256 << 10;
constexpr double kTileBytes = 2 << 20;
// Up to this many positions, the product waits for memory, and a copy of the weight cannot pay.
constexpr double kFewPositions = 24;
// With few positions, a short panel reads few enough rows at once for the hardware to prefetch.
constexpr Index kShortPanelRows = 16;
constexpr Index kWideColumns = 1024, kColumns = 512, kNarrowColumns = 256, kLeastColumns = 128;
constexpr Index kLeastRows = 16;         // In a block that is narrowed for many threads.
constexpr double kSplitPositions = 256;  // The fewest in a split of a weight gradient.
constexpr Index kWantedBlocks = 8, kFewResultChannels = 64, kResultChannels = 128;
constexpr double kSetupCycles = 6000, kTileCycles = 500, kRunCycles = 3, kVectorCycles = 2;
// Measured times over the plain estimates.
constexpr double kCol2ImScale = 1.6, kStagingScale = 1.5, kDotsScale = 0.85, kGemmScale = 1.1;
constexpr double kTransposeByteCycles = 0.2, kCopyByteCycles = 0.04;
}  // namespace overlap_add

}  // namespace tpe::cpu::machine
