// The operators' schemas. They are defined here so that a C++ program can load the library too.
#include <torch/csrc/stable/library.h>

#define TPE_GEOMETRY "int[] stride, SymInt[] offset, int[] dilation, SymInt groups, int[] modes"

STABLE_TORCH_LIBRARY(torch_pad_ext, library) {
  library.def(
      "pad(Tensor input, SymInt[] widths, int[] modes, float real=0., float imag=0., "
      "int? exact=None) -> Tensor");
  library.def("pad_adjoint(Tensor grad, SymInt[] widths, int[] modes) -> Tensor");
  library.def(
      "conv_transpose(Tensor input, Tensor weight, Tensor? bias, SymInt[] "
      "output_size, " TPE_GEOMETRY ") -> Tensor");
  library.def("conv(Tensor input, Tensor weight, SymInt[] output_size, " TPE_GEOMETRY
              ") -> Tensor");
  library.def(
      "conv_weight(Tensor input, Tensor grad, bool bias, SymInt[] kernel_size, " TPE_GEOMETRY
      ") -> (Tensor, Tensor)");
  library.def(
      "padded_conv(Tensor input, Tensor weight, Tensor? bias, SymInt[] output_size, " TPE_GEOMETRY
      ") -> Tensor");
  library.def("padded_conv_input(Tensor grad, Tensor weight, SymInt[] input_size, " TPE_GEOMETRY
              ") -> Tensor");
  library.def(
      "padded_conv_weight(Tensor input, Tensor grad, bool bias, SymInt[] kernel_size, " TPE_GEOMETRY
      ") -> (Tensor, Tensor)");
}

// The private operators may change in any release. Most are defined beside their kernels.
STABLE_TORCH_LIBRARY(_torch_pad_ext, library) {
  library.def(
      "antialiased_snake(Tensor input, Tensor up, Tensor down, Tensor alpha, Tensor inv_beta, "
      "float gain, SymInt crop, SymInt doubled_size, SymInt pad, SymInt output_size) -> Tensor");
}
