// The CPU kernels of the convolution operators, as candidates for the selector.
#pragma once

#include "cpu/conv/algorithm.h"
#include "select/select.h"

namespace tpe::cpu {

// The estimates count cycles, and the selector seconds.
constexpr double kCycleSeconds = 1 / 2.5e9;

// What `pack` wrote, if anything.
struct Packed {
  // The algorithm and the form that it is in, checked.
  Indices form() const;

  const void* data = nullptr;
  Index bytes = 0;
};

struct Prepared;  // What the schedules of one problem refer to.

// One algorithm's schedule for one problem.
struct Candidate : select::Candidate {
  void run(const ConvData& data) const;
  const ConvPlan& plan() const;

  std::shared_ptr<const Prepared> prepared;
  Index algorithm;  // Its place in `algorithm_names`.
  Schedule schedule;
  // For a schedule that `spreads`, the cheapest that does not. It makes the calls that this
  // declines.
  std::shared_ptr<const Candidate> substitute;
};

// One for each algorithm that applies.
select::Candidates candidates(const ConvPlan& plan, Packed packed, const select::Wishes& wishes);

// The form to pack a weight in, for inputs of any size that reach the same taps as that of `plan`.
class Packer {
 public:
  explicit Packer(const ConvPlan& plan);

  Index algorithm() const { return packer_->algorithm; }
  Index form() const { return packer_->schedule.form; }
  std::array<Index, 2> kept_taps() const;  // As in trim.h.
  Index packed_bytes() const;              // Zero for a layer that has nothing to gain.
  void pack(const void* weight, void* packed) const;

 private:
  std::shared_ptr<const Candidate> packer_;
};

std::vector<std::string_view> algorithm_names();

// For tests: this variant of an algorithm, which names a scheme of Winograd's or a numbering of the
// phases. -1 restores the usual choice. Returns the number of Winograd's.
Index force_scheme(Index form);
Index forced_form();

// For tests: a bit for each algorithm that has run since the last call.
Index algorithms_run();

}  // namespace tpe::cpu
