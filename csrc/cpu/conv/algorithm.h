// The table of algorithms, and what an entry answers. The selector, `freeze`, `explain`, the tests
// and the benchmarks know the algorithms only from here.
#pragma once

#include <functional>
#include <optional>

#include "cpu/conv/phases.h"

// One line for each algorithm. Its folder defines `schedule_NAME`, and `explain` reports NAME.
// clang-format off
#define TPE_CONV_ALGORITHMS(ALGORITHM) \
  ALGORITHM(direct)                    \
  ALGORITHM(overlap_add)               \
  ALGORITHM(depthwise_rows)            \
  ALGORITHM(depthwise_pixels)          \
  ALGORITHM(pointwise)                 \
  ALGORITHM(pixel_gemm)                \
  ALGORITHM(winograd)                  \
  ALGORITHM(phase_gemm)                \
  ALGORITHM(phase_rows)                \
  ALGORITHM(depthwise_channels)        \
  ALGORITHM(small_groups)              \
  ALGORITHM(matrix_vector)
// clang-format on

namespace tpe::cpu {

// A weight in the form that one algorithm multiplies by.
struct PackedWeight {
  static constexpr Index kAnyForm = -1;

  // The algorithm's own number for the form. With kAnyForm nothing is packed yet: the algorithm
  // picks a form of at most `bytes`, and estimates as if it were.
  Index form;
  const void* data;
  Index bytes;
};

// One call: of any of the three operators, as `plan.target` says.
struct Request {
  const ConvPlan& plan;
  const PhaseSplits& phases;
  const PackedWeight* packed;  // Null where the weight is read from its tensor.
  bool allow_spreading;        // Whether a schedule that `spreads` will do.
};

// One algorithm's way to make that call. It may refer to the request's plan and phases.
struct Schedule {
  double cycles;            // Estimated, in the units of machine.h.
  double thread_bytes = 0;  // Scratch for each thread.
  double shared_bytes = 0;  // Scratch for all of them, such as packed weights.
  // Returns whether every result was finite, or is right even if it is not.
  std::function<bool(const ConvData&)> run;
  // Whether an overflow, or a weight that is not finite, can reach results that it has no term in.
  bool spreads = false;

  // Only in answer to a request with a packed weight.
  Index form = 0, packed_bytes = 0;
  std::function<void(const void* weight, void* packed)> pack;
};

// Each is empty where its algorithm does not apply. One that packs nothing ignores `packed`.
#define TPE_DECLARE(name) std::optional<Schedule> schedule_##name(const Request& request);
TPE_CONV_ALGORITHMS(TPE_DECLARE)
#undef TPE_DECLARE

// Keeps the cheaper of two schedules in `best`.
inline void keep_cheaper(std::optional<Schedule>& best, std::optional<Schedule> other) {
  if (other && (!best || other->cycles < best->cycles)) best = std::move(other);
}

}  // namespace tpe::cpu
