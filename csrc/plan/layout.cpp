#include "plan/layout.h"

#include <algorithm>

namespace tpe {
namespace {

// The axis that is `place` steps from the innermost one in memory.
Index axis_at(Index place, Index rank, bool channels_last) {
  if (!channels_last) return rank - 1 - place;
  return place == 0 ? 1 : place == rank - 1 ? 0 : rank - place;
}

}  // namespace

bool Layout::empty() const { return std::find(sizes.begin(), sizes.end(), 0) != sizes.end(); }

bool is_channels_last(const Layout& layout) {
  const Index rank = layout.rank();
  if ((rank != 4 && rank != 5) || layout.empty() || layout.strides[1] == 0) return false;
  __int128 covered = 0;
  for (Index place = 0; place < rank; ++place) {
    const Index axis = axis_at(place, rank, true);
    // With only the batch left, nothing so far has told the two layouts apart.
    if (layout.strides[axis] < covered || (axis == 0 && covered == layout.strides[1])) return false;
    covered = static_cast<__int128>(layout.strides[axis]) * layout.sizes[axis];
  }
  return true;
}

bool has_strides_of(const Layout& layout, const Layout& other) {
  for (Index a = 0; a < layout.rank(); ++a) {
    if (layout.sizes[a] > 1 && layout.strides[a] != other.strides[a]) return false;
  }
  return true;
}

Layout dense_layout(Indices sizes, bool channels_last) {
  const Index rank = static_cast<Index>(sizes.size());
  Indices strides(rank);
  Index stride = 1;
  for (Index place = 0; place < rank; ++place) {
    const Index axis = axis_at(place, rank, channels_last), size = greater(sizes[axis], 1);
    strides[axis] = stride;
    check(!__builtin_mul_overflow(stride, size, &stride) && stride < kMaxExtent,
          "an output of shape ", sizes, " is too large");
  }
  return {std::move(sizes), std::move(strides)};
}

}  // namespace tpe
