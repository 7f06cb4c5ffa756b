// AVX-512, as from Skylake and Zen 4 on.
#pragma once

#define TPE_ISA avx512
#define TPE_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#define TPE_VECTOR_BYTES 64
#define TPE_REGISTERS 32
