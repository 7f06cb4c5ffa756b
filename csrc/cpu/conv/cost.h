// Estimates for the kernels that several algorithms share, in the cycles of machine.h.
#pragma once

#include <cmath>

#include "cpu/conv/machine.h"
#include "cpu/runtime/instruction_set.h"

namespace tpe::cpu {

// For `gemm` with `depth` steps in `ranges` ranges, and at most `rows` rows in a register tile.
// A vector of B takes `b_load` cycles, which is more than one if it straddles cache lines.
inline double gemm_cycles(Number number, double m, Index n, double depth, double ranges, Index rows,
                          double b_load = 1) {
  using namespace machine::gemm;
  const Index registers = kernels().registers, vectors = ceil_div(n, lanes_of(number));
  const Index panels = ceil_div(vectors, registers / 8);
  const double wide = static_cast<double>(vectors) / panels;
  const double row_tiles =
      std::ceil(m / std::min<double>(rows, std::floor((registers - 1) / wide) - 1));
  const double tall = m / row_tiles;
  // Bound by the multiplies, by the instructions issued, by the latency of one sum, or by loads.
  const double issuing = (tall * wide + tall + wide + kLoopInstructions) / kIssuedPerCycle;
  const double step = std::max({tall * wide / 2, issuing, kLatencyCycles, b_load * wide}) +
                      (b_load > 1) * kSplitLoadCycles * wide;
  return row_tiles * panels *
         (depth * step + kRangeCycles * ranges + kCallCycles + kStoreCycles * tall * wide);
}

// The steps that the register tiles of `gemm` take in all, with `rows`.
inline double tile_steps(Index m, Index n, double depth, Number number) {
  const Index registers = kernels().registers, vectors = ceil_div(n, lanes_of(number));
  const Index panels = ceil_div(vectors, registers / 8);
  const Index rows = (registers - 1) / ceil_div(vectors, panels) - 1;
  return depth * panels * ceil_div(m, lesser(rows, machine::gemm::kIndirectRows));
}

// For `dots` over `ranges` ranges of `length`.
inline double dots_cycles(Number number, double m, double n, Index length, double ranges) {
  using namespace machine::dots;
  if (m == 0) return 0;  // A phase that no tap reaches.
  const double side = kernels().registers == 32 ? 4 : 3;
  const double tiles = std::ceil(m / side) * std::ceil(n / side), sums = m * n / tiles;
  const double step = std::max(kSumCycles * sums, machine::gemm::kLatencyCycles);
  return tiles * (ranges * (ceil_div(length, lanes_of(number)) * step + kRangeCycles) +
                  machine::gemm::kCallCycles + kReduceCycles * sums);
}

inline double with_few_tasks(double cycles, double tasks) {
  using namespace machine;
  if (tasks >= 4 || cycles <= kParallelCycles) return cycles;
  return cycles * (tasks < 2 ? kOneTaskPenalty : kFewTasksPenalty);
}

}  // namespace tpe::cpu
