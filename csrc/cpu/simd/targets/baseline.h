// SSE2 on x86-64, NEON on Arm.
#pragma once

#define TPE_ISA baseline
#define TPE_VECTOR_BYTES 16
#ifdef __aarch64__
#define TPE_REGISTERS 32
#else
#define TPE_REGISTERS 16
#endif
