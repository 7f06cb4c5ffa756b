// The kernels that `enable` puts in place of stock's. They change speed and rounding only: a call
// that is not proved to behave the same goes back to stock.
#pragma once

#include <string_view>

#include "bindings/tensor.h"

namespace tpe::enable {

using Library = torch::stable::detail::StableLibrary;

void register_convolutions(Library& library);
void register_pads(Library& library);
void forget_plans();  // Those that this thread keeps.

// Every kernel starts with this. It returns false while the kernel is only to pass calls on.
bool enter();

// Why a call is left to stock, or null if it is not.
using Reason = const char*;

// A verdict for Python, as characters, since the stable ABI leaks strings.
inline Indices verdict_text(Reason reason, std::string_view algorithm) {
  const std::string text = reason ? std::string("aten: ") + reason : std::string(algorithm);
  return {text.begin(), text.end()};
}

}  // namespace tpe::enable
