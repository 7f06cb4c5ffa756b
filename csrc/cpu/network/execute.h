// One call of a planned program.
#pragma once

#include "cpu/network/plan.h"

namespace tpe::cpu {

class Execution {
 public:
  // `buffer` has the plan's size, and is aligned to a cache line.
  Execution(const NetworkPlan& plan, char* buffer);

  // Any stage but a convolution that is stock's.
  void run(const Stage& stage);
  // A step's epilogue for each of its sets of rows, which are written to `memory`.
  std::vector<Epilogue> epilogues(Index step, char* memory) const;

  // Of each value. The caller sets those that are apart from the buffer, before they are needed.
  std::vector<char*> addresses;

 private:
  char* address(Index value) const { return value == Step::kNone ? nullptr : addresses[value]; }
  void convolve(const Step& step, const Candidate& candidate, char* result, char* source,
                const Epilogue& epilogue) const;
  void run_bands(const Stage& stage) const;
  void run_piece(Index step, const Piece& piece, char* result, char* source,
                 const Epilogue& epilogue) const;
  void pool(Index step, const Piece& piece, char* result, const char* source) const;
  void map_planes(Index step, const std::vector<Epilogue>& epilogues) const;
  void average(Index step) const;
  void join(Index step) const;

  const NetworkPlan& plan_;
  const Program& program_;
  char* const buffer_;
};

}  // namespace tpe::cpu
