// How a program runs on tensors of given shapes.
#pragma once

#include <atomic>

#include "cpu/conv/conv.h"
#include "cpu/network/program.h"

namespace tpe::cpu {

// While a thread works on a band, the kernels that it calls must not look for others.
inline thread_local bool works_alone = false;

struct WorkingAlone {
  WorkingAlone() { works_alone = true; }
  ~WorkingAlone() { works_alone = false; }
};

// For tests: the rows of a band, in every chain that can be made. 0 is none, and -1 the usual.
inline std::atomic<Index> forced_band_rows{-1};

// What the selector takes for a step or for a band of it. It is null where stock makes the call.
using Choice = std::shared_ptr<const Candidate>;
using Selector =
    std::function<Choice(Index step, const ConvLayouts&, const ConvArguments&, bool is_band)>;

// What one step makes of a band: rows of the first spatial axis, from rows of its input.
struct Piece {
  Index first, count, source_first, source_count;
  Choice choice;
};

// One step on whole tensors, or a chain. Each step of a chain but the first reads the one before,
// and a thread takes a band through all of them, so that the tensors between stay in its cache.
struct Stage {
  Index begin, end;
  std::vector<std::vector<Piece>> bands;  // Of one sample. There are none for whole tensors.
  Index band_bytes = 0;                   // The most that lies between two steps.
  Index threads = 1;
  // Places in the buffer: the epilogues' rows, and two bands for each thread.
  Index rows_at = 0, bands_at = 0;
};

struct NetworkPlan {
  static constexpr Index kApart = -1;

  NetworkPlan(Program program, const Selector& select);

  // The memory of a step's rows, for each sample where they vary.
  Index rows_bytes(Index step) const;
  Index row_sets(Index step) const;

  const Program program;
  std::vector<Choice> choices;  // For each step.
  std::vector<Stage> stages;
  // For each value: its place in the buffer unless it is apart, and the last step that reads it.
  Indices places, last_reads;
  Index buffer_bytes = 0;
};

}  // namespace tpe::cpu
