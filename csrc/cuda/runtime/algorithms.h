// The names under which the selector, `explain` and the tests know the kernels.
#pragma once

#include "select/settings.h"

namespace tpe::cuda {

enum class Algorithm {
  kRows,
  kRows64,
  kGemm128x128,
  kGemm64x256,
  kGemm128x64,
  kGemm64x128,
  kGemm32x256,
  kDepthwise,
  kChannelsLast,
  kGeneral
};
constexpr std::string_view kNames[] = {
    "rows",        "rows64",      "gemm_128x128", "gemm_64x256",   "gemm_128x64",
    "gemm_64x128", "gemm_32x256", "depthwise",    "channels_last", "general"};

constexpr std::string_view name_of(Algorithm algorithm) {
  return kNames[static_cast<int>(algorithm)];
}

inline bool is_forced(Algorithm algorithm) {
  return select::settings().forced == select::code_of(name_of(algorithm));
}

// For tests: a bit for each algorithm that has run.
inline std::atomic<Index> algorithms_run{0};

inline Algorithm noted(Algorithm algorithm) {
  algorithms_run.fetch_or(Index{1} << static_cast<int>(algorithm), std::memory_order_relaxed);
  return algorithm;
}

}  // namespace tpe::cuda
