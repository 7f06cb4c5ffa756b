// The eager pads that are better left to stock. Both sides copy at the speed of memory, so a rule
// serves in place of an estimate.
#pragma once

#include "plan/layout.h"

namespace tpe::cpu {

struct StockPad {
  const Layout& input;
  Index element_size;
  const Indices& widths;
  bool mirrors;  // Reflection or replication, and otherwise a constant.
  bool has_gradient;
  // Stock's mirroring pads save a tensor, so a second backward pass through one fails. This says
  // that a convolution follows, through which it would fail too.
  bool may_save;
};

bool is_stock_faster(const StockPad& pad);

}  // namespace tpe::cpu
