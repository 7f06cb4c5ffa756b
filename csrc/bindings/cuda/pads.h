// A pad that stock has too, as the selector sees it.
#pragma once

#include "bindings/cuda/contest.h"

namespace tpe {

class CudaPad final : public Contest {
 public:
  // With `is_gradient`, `source` is the gradient of the padded tensor.
  CudaPad(const Tensor& source, const Indices& widths, Mode mode, bool is_gradient)
      : Contest(source), source_(source), widths_(widths), mode_(mode), is_gradient_(is_gradient) {}

  // Whether stock has a single call for it, with the strides of our result. The rest is for those.
  bool is_stocks() const;
  Indices result_sizes() const;
  select::Selection select(bool may_time = true);
  Results run(const select::Candidate& candidate) override;

 private:
  select::Candidates candidates(const select::Wishes& wishes) override;
  std::optional<Tolerance> tolerance() const override;
  std::string described(const std::string& message) const override;

  const Tensor& source_;
  const Indices& widths_;
  const Mode mode_;
  const bool is_gradient_;
};

}  // namespace tpe
