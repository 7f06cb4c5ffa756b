// Changes a value's layout between contiguous and channels-last.
#pragma once

#include "cpu/network/program.h"

namespace tpe::cpu {

// `result` gets the layout of `value`, and `source` has the other one.
void relayout(const Value& value, bool to_channels_last, void* result, const void* source);

}  // namespace tpe::cpu
