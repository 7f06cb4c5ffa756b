#ifdef __x86_64__
#include "cpu/simd/targets/avx2.h"
// The target comes first.
#include "cpu/simd/table.h"
#endif
