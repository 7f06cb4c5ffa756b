// What users and tests can set, for the whole process.
#pragma once

#include <atomic>
#include <string_view>

#include "plan/common.h"

namespace tpe::select {

// A candidate's name as a number. The empty name is 0.
constexpr Index code_of(std::string_view name) {
  uint64_t code = 0;
  for (char letter : name) code = code * 131 + letter;
  return static_cast<Index>(code);
}

constexpr std::string_view kStock = "aten";

// It is plain data, so that the libraries of several devices can share one by its address.
struct Settings {
  std::atomic<bool> enabled{false}, tunes{false}, allows_winograd{true};
  // For tests: the code of the candidate to use wherever it applies. Elsewhere, and for a name that
  // no candidate has, it is the cheapest of ours.
  std::atomic<Index> forced{0};
  // It grows whenever the selector may answer differently, for those who hold on to an answer.
  std::atomic<Index> changes{0};
};

Settings& settings();  // Each library's bindings define it.

// The settings that a list of candidates depends on, read once so that they hold for all of it.
struct Wishes {
  bool allows_winograd = settings().allows_winograd;
  Index forced = settings().forced;
};

}  // namespace tpe::select
