// Checks the arguments of the anti-aliased activation, which cpu/antialias/antialias.h defines.
#include "cpu/antialias/antialias.h"

#include "bindings/tensor.h"

namespace tpe {
namespace {

const float* floats(const Tensor& tensor) {
  return static_cast<const float*>(tensor.const_data_ptr());
}

// An operand that broadcasts to [1, channels, 1].
cpu::ChannelRows per_channel(const char* name, const Tensor& tensor, const Tensor& input) {
  check_matches(name, tensor, input);
  const Layout layout = checked_layout(name, tensor);
  const Index channels = input.size(1), axis = layout.rank() - 2;
  bool fits = layout.rank() <= 3;
  for (Index a = 0; a < layout.rank(); ++a) {
    fits &= layout.sizes[a] == 1 || (a == axis && layout.sizes[a] == channels);
  }
  check(fits, name, " must broadcast to shape ", Indices{1, channels, 1}, ", got shape ",
        layout.sizes);
  return {floats(tensor), 1, axis >= 0 && layout.sizes[axis] > 1 ? layout.strides[axis] : 0, 0};
}

cpu::ChannelRows filters(const char* name, const Tensor& tensor, const Tensor& input) {
  check_matches(name, tensor, input);
  const Layout layout = checked_layout(name, tensor);
  const Indices& sizes = layout.sizes;
  check(layout.rank() == 3 && sizes[0] == input.size(1) && sizes[1] == 1 && sizes[2] >= 1 &&
            sizes[2] < kMaxExtent,
        name, " must have shape [", input.size(1), ", 1, taps] with at least one tap, got shape ",
        sizes);
  return {floats(tensor), sizes[2], layout.strides[0], layout.strides[2]};
}

Index within(const char* name, Index value, Index least) {
  check(value >= least && value < kMaxExtent, name, " must be from ", least, " to ", kMaxExtent - 1,
        ", got ", value);
  return value;
}

Tensor antialiased_snake(const Tensor& input, const Tensor& up, const Tensor& down,
                         const Tensor& alpha, const Tensor& inv_beta, double gain, int64_t crop,
                         int64_t doubled_size, int64_t pad, int64_t output_size) {
  check(input.is_cpu() && dtype_of(input) == ScalarType::Float,
        "input must be a float32 CPU tensor, got type ", dtype_name(input));
  const Layout layout = checked_layout("input", input);
  check(layout.rank() == 3, "input must have shape [batch, channels, length], got shape ",
        layout.sizes);
  const cpu::AntialiasedSnake call{
      .input = {floats(input), within("input's length", layout.sizes[2], 1), layout.strides[1],
                layout.strides[2]},
      .up = filters("up", up, input),
      .down = filters("down", down, input),
      .alpha = per_channel("alpha", alpha, input),
      .inv_beta = per_channel("inv_beta", inv_beta, input),
      .batch = layout.sizes[0],
      .batch_step = layout.strides[0],
      .channels = layout.sizes[1],
      .gain = static_cast<float>(gain),
      .crop = within("crop", crop, 1 - kMaxExtent),
      .doubled_size = within("doubled_size", doubled_size, 1),
      .pad = within("pad", pad, 1 - kMaxExtent),
      .output_size = within("output_size", output_size, 0)};
  const Layout result = dense_layout({call.batch, call.channels, output_size}, false);
  Tensor output = allocate(input, result, dtype_code(input));
  if (!result.empty()) cpu::antialiased_snake(call, static_cast<float*>(output.mutable_data_ptr()));
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(_torch_pad_ext, CPU, library) {
  library.impl("antialiased_snake", TORCH_BOX(&antialiased_snake));
}

}  // namespace tpe
