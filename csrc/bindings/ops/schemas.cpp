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

// Behind `freeze`, `explain`, `enable`, the backend and the tests. These may change in any release.
STABLE_TORCH_LIBRARY(_torch_pad_ext, library) {
  library.def(
      "antialiased_snake(Tensor input, Tensor up, Tensor down, Tensor alpha, Tensor inv_beta, "
      "float gain, SymInt crop, SymInt doubled_size, SymInt pad, SymInt output_size) -> Tensor");
  library.def(
      "explain(Tensor input, Tensor weight, Tensor? packed, bool transposed, SymInt[] "
      "output_size, " TPE_GEOMETRY ") -> int[]");
  library.def("allow_winograd(bool allowed) -> bool");
  library.def("force(int instruction_set, int algorithm) -> int");
  library.def("force_stock() -> ()");
  library.def("keep_calls(bool keeps) -> ()");
  library.def("force_bfloat16_units(int units) -> ()");
  library.def("fewest_tasks() -> int");
  library.def("force_scheme(int form) -> int");
  library.def("algorithm_names() -> int[]");
  library.def("algorithms_run() -> int");

  library.def("set_enabled(bool enabled, bool has_threads) -> ()");
  library.def("note_stock_error(int type, int[] message) -> ()");
  library.def("is_tracing(Tensor tensor) -> bool");
  library.def("pads_run() -> int");
  library.def(
      "pad_verdict(Tensor? grad, Tensor input, int[] padding, int rank, int mode) -> int[]");
  library.def(
      "convolution_verdict(Tensor? grad, Tensor input, Tensor weight, Tensor? bias, int[] stride, "
      "int[] padding, int[] dilation, bool transposed, int[] output_padding, int groups, "
      "bool of_weight) -> int[]");
}
