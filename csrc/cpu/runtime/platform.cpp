// On Windows, torch is built by MSVC and this library by a MinGW compiler, and neither can catch
// the other's exceptions. Torch's never reach us, since its C interface returns a status. Ours
// leave inside one of MSVC's kind, for which setup.py compiles this file a second time, for MSVC's
// ABI and without any header.
#ifdef _WIN32
extern "C" {
// An exception of ours is a pointer to a std::exception_ptr.
void* tpe_copy_error(void* error) noexcept;
void tpe_free_error(void* error) noexcept;
// Unless one name is exported, the linker exports them all.
[[noreturn]] __declspec(dllexport) void tpe_throw_as_msvc(void* error, const char* message);
}
#endif

#ifdef _MSC_VER

// The code below refers to these two parts of MSVC's library, and never uses them.
void* type_info_vtable[1] asm("??_7type_info@@6B@");
void operator delete(void*, size_t) noexcept {}

// MSVC's runtime matches classes by name, so this stands for its own, whose layout it has.
namespace std {
class exception {
 public:
  explicit exception(const char* message) : message_(message) {}
  virtual ~exception() {}
  virtual const char* what() const { return message_; }

 private:
  const char* message_;
  bool owns_message_ = false;
};
}  // namespace std

// It keeps our exception, and so its message, alive for as long as torch holds this one.
struct CarriedError : std::exception {
  CarriedError(void* error, const char* message) : exception(message), error(error) {}
  CarriedError(const CarriedError& other) : exception(other), error(tpe_copy_error(other.error)) {}
  ~CarriedError() override { tpe_free_error(error); }
  void* error;
};

void tpe_throw_as_msvc(void* error, const char* message) { throw CarriedError(error, message); }

#else

#include "cpu/runtime/platform.h"

#include <exception>

#include "plan/common.h"

#ifdef _WIN32
#include <windows.h>

void* tpe_copy_error(void* error) noexcept {
  return new std::exception_ptr(*static_cast<std::exception_ptr*>(error));
}
void tpe_free_error(void* error) noexcept { delete static_cast<std::exception_ptr*>(error); }
#else
#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tpe::platform {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (4 << 20)) return;
  const Index page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<Index>(data);
  const Index begin = round_up(address, page), end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

#ifdef _WIN32
void* find_in_torch(const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(GetModuleHandleA("torch_cpu.dll"), name));
}

bool around_fork(void (*)(), void (*)()) { return false; }
#else
// The search takes in the libraries that ours depends on, however they were loaded.
void* find_in_torch(const char* name) {
#ifdef USE_CUDA  // That library does not depend on torch's, so that it builds beside any torch.
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
#else
  return dlsym(RTLD_DEFAULT, name);
#endif
}

bool around_fork(void (*before)(), void (*after)()) {
  return pthread_atfork(before, after, after) == 0;
}
#endif

#ifdef _WIN32
void carry_errors(Kernel kernel, uint64_t* stack, uint64_t arguments, uint64_t results) {
  // MSVC's exception will skip this frame's destructors, so it is thrown after the handler.
  void* error;
  const char* message;
  try {
    return kernel(stack, arguments, results);
  } catch (const std::exception& caught) {
    error = new std::exception_ptr(std::current_exception());
    message = caught.what();
  }
  tpe_throw_as_msvc(error, message);
}
#endif

}  // namespace tpe::platform

#endif
