#include "cpu/runtime/scratch.h"

#include <sys/mman.h>
#include <unistd.h>

namespace tpe::cpu {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes < (4 << 20)) return;
  const Index page = sysconf(_SC_PAGESIZE), address = reinterpret_cast<Index>(data);
  const Index begin = round_up(address, page), end = (address + bytes) / page * page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace tpe::cpu
