// The twin of csrc/bindings/cuda/current.cpp. The CPU has no device to switch to, and no stream.
#include "bindings/cuda/current.h"

tpe::CurrentStream::CurrentStream(int32_t) {}
