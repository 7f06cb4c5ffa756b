// What `tune()` needs from a GPU, for pads and convolutions alike: how to time and check a
// candidate.
#pragma once

#include "bindings/cuda/device.h"
#include "select/select.h"

namespace tpe {

// The settings of `torch.backends.cudnn`.
struct CudnnSettings {
  CudnnSettings();

  bool is_enabled, benchmarks, is_deterministic, allows_tf32;
};

class Contest : protected select::Device {
 public:
  virtual Results run(const select::Candidate& candidate) = 0;

 protected:
  explicit Contest(const Tensor& input) : device_(input) {}
  ~Contest() = default;

  // The largest magnitude, or NaN. It waits for the current stream.
  static double largest(const Tensor& tensor);

  // A result agrees if it is within `share * (the reference's largest + scale)` of the reference.
  // The scales make room for sums that cancel.
  struct Tolerance {
    double share, scale, bias_scale = 0;
  };
  // Nothing if the operands would prove nothing, as zeros would.
  virtual std::optional<Tolerance> tolerance() const = 0;
  static double share_of(Number number, bool may_be_tf32);

  // The warning about a candidate that disagrees, for the selector's.
  virtual std::string described(const std::string& message) const { return message; }

  // One of stock's operators, through the dispatcher.
  template <class... Arguments>
  static Tensor call(const char* name, const Arguments&... arguments) {
    StableIValue stack[] = {torch::stable::detail::from(arguments)...};
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, "", stack, TORCH_ABI_VERSION));
    return torch::stable::detail::to<Tensor>(stack[0]);
  }

  Cuda device_;
  const CudnnSettings cudnn_;

 private:
  bool is_deterministic() final;
  bool can_time() final;
  double time(const select::Candidate& candidate) final;
  void keep_as_reference() final { reference_ = last_; }
  bool agrees_with_reference() final;
  void warn(const std::string& message) final;

  std::vector<const select::Candidate*> warm_;
  std::optional<Results> last_, reference_;
  Tolerance tolerance_;
  bool has_overflown_ = false;  // Whether the reference is not finite.
};

}  // namespace tpe
