#include "cpu/simd/targets/baseline.h"
// The target comes first.
#include "cpu/simd/table.h"
