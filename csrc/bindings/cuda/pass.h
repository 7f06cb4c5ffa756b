// One pass on a GPU, as the selector sees it. Wherever stock can make it, only `tune()` may prefer
// another candidate, since none of ours has earned a default.
#pragma once

#include "bindings/cuda/contest.h"
#include "bindings/stock/hand_off.h"
#include "cpu/simd/activation.h"

namespace tpe {

class CudaPass final : public Contest {
 public:
  explicit CudaPass(const Pass& pass, const cpu::Epilogue* epilogue = nullptr)
      : Contest(*pass.first), pass_(pass), epilogue_(epilogue) {}

  // Without `may_time` it reads no tensor.
  select::Selection select(bool may_time = true);
  Results run(const select::Candidate& candidate) override;

 private:
  select::Candidates candidates(const select::Wishes& wishes) override;
  std::optional<Tolerance> tolerance() const override;

  ConvData data(const Results& results) const;
  bool can_run_channels_last(const StockLayer& layer) const;
  Results run_channels_last(const StockLayer& layer);

  const Pass& pass_;
  const cpu::Epilogue* const epilogue_;
};

}  // namespace tpe
