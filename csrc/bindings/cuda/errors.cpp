// The stable ABI can throw only a RuntimeError. This needs the constructor and the two virtual
// functions of c10::Error, which torch 2.11 to 2.14 share.
#undef TORCH_TARGET_VERSION
#include <c10/util/Exception.h>

namespace tpe {

[[noreturn]] void fail_out_of_memory(const std::string& message) {
  throw c10::OutOfMemoryError(message);
}

}  // namespace tpe
