#include "bindings/cuda/current.h"

#include "cpu/runtime/platform.h"
#include "plan/common.h"

namespace tpe {

CurrentStream::CurrentStream(int32_t device) : guard_(std::in_place, device) {
  // It is looked up rather than linked, so that this library can be built beside any torch.
  static const auto get = reinterpret_cast<decltype(&aoti_torch_get_current_cuda_stream)>(
      platform::find_in_torch("aoti_torch_get_current_cuda_stream"));
  check(get != nullptr, "libtorch_cuda.so does not tell the current stream");
  TORCH_ERROR_CODE_CHECK(get(device, &handle));
}

}  // namespace tpe
