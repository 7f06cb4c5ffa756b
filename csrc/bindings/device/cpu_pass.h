// One pass on the CPU, as the selector sees it: its candidates, and how to run, time and check
// them.
#pragma once

#include <atomic>

#include "bindings/device/cpu.h"
#include "bindings/stock/hand_off.h"

namespace tpe {

// Under `enable()` the program called stock, which may then make any pass. Such a pass may also
// give an operand other strides than it has, and our kernels then read a copy.
enum class Caller { kOurLayer, kStock };

class CpuPass final : select::Device {
 public:
  CpuPass(const Pass& pass, Caller caller, const Fused& fused = {})
      : pass_(pass), caller_(caller), fused_(fused) {}

  // Without `may_time` it reads no tensor.
  select::Selection select(bool may_time = true);
  Results run(const select::Candidate& candidate) const;

  // For tests: it may change each list of candidates.
  static inline std::atomic<void (*)(select::Candidates&)> tamper{nullptr};

 private:
  select::Candidates candidates(const select::Wishes& wishes) override;
  bool is_deterministic() override { return !stock::is_reachable() || stock::is_deterministic(); }
  bool can_time() override;
  double time(const select::Candidate& candidate) override;
  void keep_as_reference() override;
  bool agrees_with_reference() override;
  void warn(const std::string& message) override { stock::warn(message); }

  const Pass& pass_;
  const Caller caller_;
  const Fused fused_;
  std::optional<Tensor> last_, reference_;
  double tolerance_ = 0;
};

}  // namespace tpe
