// A frozen layer's call on a GPU, with its norm and activation. Python makes it only under
// `tune()`.
#include "bindings/cuda/pass.h"
#include "bindings/frozen/rows.h"
#include "cuda/conv/table.h"
#include "cuda/runtime/index.h"

namespace tpe {
namespace {

using Optional = std::optional<Tensor>;

Tensor fused_conv(const Tensor& input, const Tensor& weight, const Optional& bias, bool transposed,
                  const Indices& output_size, const Indices& stride, const Indices& offset,
                  const Indices& dilation, int64_t groups, const Indices& modes,
                  const Optional& scale, const Optional& shift, const Optional& mean,
                  const Optional& variance, double eps, int64_t activation, double first,
                  double second) {
  cpu::Epilogue epilogue{.activation = checked_activation(activation, first, second)};
  const ConvArguments arguments{stride, offset, dilation, groups, modes, transposed};
  const ConvCall call(arguments.output(), input, weight, bias, output_size, arguments);
  const Indices& sizes = call.layouts[call.target].sizes;
  const cpu::Rows rows = checked_norm(input, sizes[1], scale, shift, mean, variance, eps);
  if (!rows.has_norm() && epilogue.is_idle()) return run_convolution<Cuda>(call);

  check(call.number != Number::kFloat64, "input must not be float64 on CUDA");
  double count = 1;
  for (Index size : sizes) count *= size;
  check(call.has_sums() && sizes[1] * call.bias_stride() < cuda::kMaxCount32 &&
            count < cuda::kMaxCount32,
        "on CUDA neither the input nor the result may be empty, or the result huge, got shape ",
        sizes);
  Cuda device(input);
  device.check_can_run();
  if (rows.has_norm()) cuda::fold_norm(device, rows, sizes[1], epilogue);
  CudaPass pass(call, &epilogue);
  return pass.run(*pass.select().candidate).written;
}

}  // namespace

TPE_CUDA_LIBRARY(_torch_pad_ext, library) { library.impl("fused_conv", TORCH_BOX(&fused_conv)); }

}  // namespace tpe
