#include "select/select.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/runtime/platform.h"
#include "select/cache.h"
#include "select/tuning.h"

namespace tpe::select {
namespace {

// It is never destroyed, since threads may outlive the library's statics. A fork waits for its
// lock, which the child could otherwise inherit from a thread that it does not have.
Cache& cache = *new Cache;
const bool kWatchesForks =
    platform::around_fork([] { cache.mutex.lock(); }, [] { cache.mutex.unlock(); });

// The three kinds of entry: a problem's choice by either basis, and a timing that problems share.
enum class Entry { kEstimated, kTimed, kShared };

// Sizes up to this decide how well tiles are filled. Larger ones share a timing within an octave.
constexpr Index kExactSize = 32, kExactBatch = 4;

Index rounded(Index size, Index exact) {
  return size <= exact ? size : exact + std::bit_width(static_cast<uint64_t>(size - 1));
}

Indices key_of(Entry entry, const Problem& problem, const Wishes& wishes) {
  const auto& [stride, offset, dilation, groups, modes, transposed] = problem.arguments;
  Indices key;
  key.reserve(80);
  key.assign({static_cast<Index>(entry), static_cast<Index>(problem.target),
              static_cast<Index>(problem.number), groups, transposed, wishes.allows_winograd,
              wishes.forced, std::ssize(stride), std::ssize(problem.context)});
  const auto add = [&](const Indices& list) { key.insert(key.end(), list.begin(), list.end()); };
  add(problem.context), add(stride), add(dilation), add(modes);
  add(problem.layouts.w.sizes), add(problem.layouts.w.strides);
  for (const Layout* layout : {&problem.layouts.x, &problem.layouts.y}) {
    if (entry != Entry::kShared) {
      add(layout->sizes), add(layout->strides);
      continue;
    }
    key.insert(key.end(), {layout->strides[1] == 1, rounded(layout->sizes[0], kExactBatch)});
    for (Index a = 2; a < layout->rank(); ++a) key.push_back(rounded(layout->sizes[a], kExactSize));
  }
  if (entry != Entry::kShared) add(offset), add(problem.details);
  return key;
}

// Empty while nothing like this problem has been timed, and it cannot be now.
std::optional<Selection> by_timing(const Problem& problem, Device& device, const Wishes& wishes,
                                   bool may_time) {
  const Indices key = key_of(Entry::kTimed, problem, wishes);
  if (auto known = cache.find(key)) return known;
  const Indices shared = key_of(Entry::kShared, problem, wishes);
  if (const auto alike = cache.find(shared)) {
    for (const auto& candidate : device.candidates(wishes)) {
      if (candidate->name == alike->candidate->name)
        return cache.offer(key, {candidate, alike->basis, alike->saved});
    }
  }
  if (!may_time || !device.can_time()) return std::nullopt;
  const Selection timed = cache.keep(key, tune(problem, device.candidates(wishes), device));
  cache.keep(shared, timed), ++settings().changes;
  return timed;
}

}  // namespace

Selection cheapest(const Candidates& candidates, const Wishes& wishes) {
  const auto order = [&](const std::shared_ptr<const Candidate>& candidate) {
    if (!wishes.forced) return std::pair<int, double>(candidate->needs_timing, candidate->estimate);
    const int place = code_of(candidate->name) == wishes.forced ? 0 : candidate->is_stock() ? 2 : 1;
    return std::pair<int, double>(place, candidate->estimate);
  };
  const auto& best = *std::min_element(candidates.begin(), candidates.end(),
                                       [&](auto& a, auto& b) { return order(a) < order(b); });
  if (wishes.forced) return {best, Basis::kForced, best->is_stock() ? 0 : HUGE_VAL};
  double stocks = HUGE_VAL;
  for (const auto& candidate : candidates) {
    if (candidate->is_stock()) stocks = candidate->estimate;
  }
  return {best, candidates.size() > 1 ? Basis::kEstimate : Basis::kRule,
          best->is_stock() ? 0 : stocks - best->estimate};
}

Selection select(const Problem& problem, Device& device, bool may_time) {
  const Wishes wishes;
  if (settings().tunes && !wishes.forced && !device.is_deterministic()) {
    if (auto timed = by_timing(problem, device, wishes, may_time)) return *timed;
  }
  const Indices key = key_of(Entry::kEstimated, problem, wishes);
  if (auto known = cache.find(key)) return *known;
  return cache.offer(key, cheapest(device.candidates(wishes), wishes));
}

void forget() { cache.clear(), ++settings().changes; }

}  // namespace tpe::select
