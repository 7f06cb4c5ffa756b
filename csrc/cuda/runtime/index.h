// Index arithmetic that costs a GPU a few instructions. Its structs are built on the host.
#pragma once

#include <cstdlib>
#include <type_traits>

#include "plan/boundary.h"

namespace tpe::cuda {

// Counts and offsets below this fit an int, even in the threads that overhang the last block.
constexpr Index kMaxCount32 = (Index{1} << 31) - (1 << 20);
// Coordinates below this fit an int, even in sums of several.
constexpr Index kMaxCoordinate32 = Index{1} << 28;

// Whether 0 <= value < count, in one comparison.
template <class I>
TPE_HOST_DEVICE bool within(I value, I count) {
  return static_cast<std::make_unsigned_t<I>>(value) < static_cast<std::make_unsigned_t<I>>(count);
}

inline bool is_aligned(const void* pointer, Index bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Divides values that are not negative by a multiplication and a shift (Granlund and Montgomery).
template <class I>
struct Divider {
  using Unsigned = std::make_unsigned_t<I>;
  using Wide = std::conditional_t<sizeof(I) == 4, uint64_t, unsigned __int128>;

  I value;
  Unsigned multiplier;
  int shift;

  Divider() = default;
  Divider(Index divisor) : value(static_cast<I>(divisor)), shift(0) {
    while ((Index{1} << shift) < divisor) ++shift;
    const Wide excess = (Index{1} << shift) - divisor;
    multiplier = static_cast<Unsigned>((excess << 8 * sizeof(I)) / divisor + 1);
  }

  // Removes the lowest digit of `index`, in this base, and returns it.
  TPE_HOST_DEVICE I pop(I& index) const {
    const Unsigned n = index, high = static_cast<Unsigned>(Wide{n} * multiplier >> 8 * sizeof(I));
    index = static_cast<I>((high + n) >> shift);
    return static_cast<I>(n) - index * value;
  }
};

// `source_of` without a division, for positions that mirror or wrap at most once.
template <class I>
struct Fold {
  I size, slope, left, right;

  Fold() = default;
  Fold(Mode mode, Index length) : size(static_cast<I>(length)) {
    slope = period_of(mode, length) == 0 ? 0 : mode == Mode::kCircular ? 1 : -1;
    left = static_cast<I>(source_of(mode, length, -1) + slope);
    right = static_cast<I>(source_of(mode, length, length) - slope * length);
  }

  // Negative where the position holds the constant.
  TPE_HOST_DEVICE I operator()(I t) const {
    // With every field read first, nvcc makes selects of this rather than branches.
    const I below = left + slope * t, above = right + slope * t, upper = t < size ? t : above;
    return t < 0 ? below : upper;
  }
};

// Whether a `Fold` is right for the positions [begin, end).
inline bool folds_once(Mode mode, Index size, Index begin, Index end) {
  const Fold<Index> fold(mode, size);
  return fold.slope == 0 || (within(fold(begin), size) && within(fold(end - 1), size));
}

}  // namespace tpe::cuda
