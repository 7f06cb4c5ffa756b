// The two pad operators on any device: checks, planning and allocation.
#pragma once

#include <algorithm>

#include "bindings/ops/fill.h"
#include "bindings/tensor.h"
#include "plan/pad.h"

namespace tpe {

inline bool all_constant(const Indices& modes) {
  return std::all_of(modes.begin(), modes.end(), [](Index mode) { return mode == 0; });
}

template <class Device>
Tensor run_pad(Device& device, const Tensor& input, const PadProblem& problem, const Fill& fill) {
  Tensor output = device.allocate(problem.output, dtype_code(input));
  if (!problem.output.empty()) {
    device.pad(problem.plan, input.element_size(), fill, input.const_data_ptr(),
               output.mutable_data_ptr());
  }
  return output;
}

template <class Device>
Tensor pad(const Tensor& input, const Indices& widths, const Indices& modes, double real,
           double imag, std::optional<int64_t> exact) {
  const PadProblem problem =
      plan_pad(PadDirection::kForward, checked_layout("input", input), widths, modes);
  Device device(input);
  return run_pad(device, input, problem, make_fill(input, {real, imag, exact}));
}

template <class Device>
Tensor pad_adjoint(const Tensor& grad, const Indices& widths, const Indices& modes) {
  const Layout layout = checked_layout("grad", grad);
  const PadProblem problem = plan_pad(PadDirection::kAdjoint, layout, widths, modes);
  Device device(grad);
  if (all_constant(modes)) {  // Nothing is summed: this is the opposite pad, for any dtype.
    Indices opposite = widths;
    for (Index& width : opposite) width = -width;
    return run_pad(device, grad, plan_pad(PadDirection::kForward, layout, opposite, modes), {});
  }
  const ScalarType dtype = dtype_of(grad);
  const ScalarType part = dtype == ScalarType::ComplexHalf     ? ScalarType::Half
                          : dtype == kBComplex32               ? ScalarType::BFloat16
                          : dtype == ScalarType::ComplexFloat  ? ScalarType::Float
                          : dtype == ScalarType::ComplexDouble ? ScalarType::Double
                                                               : dtype;
  const std::optional<Number> number = number_of(part);
  check(number.has_value(), "grad must be floating point or complex, of 16 bits or more, got ",
        dtype_name(grad));
  Tensor output = device.allocate(problem.output, dtype_code(grad));
  if (!problem.output.empty()) {
    device.pad_adjoint(part == dtype ? problem.plan : split_complex(problem.plan), *number,
                       grad.const_data_ptr(), output.mutable_data_ptr());
  }
  return output;
}

}  // namespace tpe
