#ifdef __x86_64__
#define TPE_ISA avx2
#define TPE_TARGET "avx2,fma,f16c"
#define TPE_VECTOR_BYTES 32
#define TPE_REGISTERS 16
#include "cpu/simd/network/table.h"
#endif
