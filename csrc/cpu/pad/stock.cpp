#include "cpu/pad/stock.h"

#include "cpu/runtime/threads.h"

namespace tpe::cpu {
namespace {

// From this size on, the cost of a call no longer shows, and our huge pages do.
constexpr Index kHugeBytes = 32 << 20;
// Stock pays for each row that it copies, which outweighs our autograd on many short ones.
constexpr Index kShortRow = 16, kManyRows = 1 << 14;
// Stock mirrors a channels-last pixel, or else a row, as one copy. Its threads share out the
// planes.
constexpr Index kWidePixelBytes = 512, kLongRow = 256, kPlanesPerThread = 8;
// Between these sizes, stock's slow gradient of a mirroring pad costs less than our autograd.
constexpr Index kLeastBrief = 1 << 8, kMostBrief = 1 << 13;

}  // namespace

bool is_stock_faster(const StockPad& pad) {
  const auto& [sizes, strides] = pad.input;
  const Index rank = pad.input.rank(), count = std::ssize(pad.widths);
  const bool channels_last = is_channels_last(pad.input), is_half = pad.element_size < 4;
  if (pad.input.empty() || !has_strides_of(pad.input, dense_layout(sizes, channels_last)))
    return false;
  Index elements = 1, row = kMaxExtent;  // A row lies side by side in the input and in the result.
  for (Index size : sizes) elements *= size;
  bool grows = false;
  for (Index place = 0; place < count; ++place) {
    const Index axis = rank - 1 - place / 2;
    if (pad.widths[place] != 0) row = lesser(row, strides[axis] * sizes[axis]);
    grows |= pad.widths[place] > 0;
  }
  if (!grows || elements * pad.element_size >= kHugeBytes) return false;

  // Both gradients of a constant pad are one copy, but stock's is called without Python.
  if (!pad.mirrors) return pad.has_gradient && (row > kShortRow || elements < kManyRows * row);
  if (pad.has_gradient) {  // Stock sums a half type in that type.
    return pad.may_save && elements >= kLeastBrief && elements < kMostBrief && !is_half &&
           !channels_last;
  }
  if (rank < 4 || count != 2 * (rank - 2)) return false;
  if (channels_last) return sizes[1] * pad.element_size >= kWidePixelBytes;
  return sizes[0] * sizes[1] >= kPlanesPerThread * thread_count() && sizes.back() >= kLongRow &&
         !is_half;
}

}  // namespace tpe::cpu
