// All that the CPU library does differently on Linux, macOS and Windows.
#pragma once

#include <cstdint>

namespace tpe::platform {

// Faulting in fresh 4 KiB pages costs more than filling them. Does nothing for small ranges.
void prefer_huge_pages(void* data, int64_t bytes);

// The address of a function that this torch may lack, or null.
void* find_in_torch(const char* name);

// Calls `before` ahead of each fork, and `after` in both processes. Returns whether there are
// forks.
bool around_fork(void (*before)(), void (*after)());

using Kernel = void (*)(uint64_t* stack, uint64_t arguments, uint64_t results);
void carry_errors(Kernel kernel, uint64_t* stack, uint64_t arguments, uint64_t results);

// A kernel in the form that torch may call: torch can catch what this throws.
template <Kernel kKernel>
void for_torch(uint64_t* stack, uint64_t arguments, uint64_t results) {
#ifdef _WIN32
  carry_errors(kKernel, stack, arguments, results);
#else
  kKernel(stack, arguments, results);
#endif
}

}  // namespace tpe::platform
