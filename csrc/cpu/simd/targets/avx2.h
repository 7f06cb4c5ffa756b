// AVX2, with FMA and the conversions of float16.
#pragma once

#define TPE_ISA avx2
#define TPE_TARGET "avx2,fma,f16c"
#define TPE_VECTOR_BYTES 32
#define TPE_REGISTERS 16
