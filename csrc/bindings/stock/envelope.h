// The passes that stock's CPU kernels are known to make correctly.
#pragma once

#include "bindings/stock/hand_off.h"

namespace tpe {

// Our layers hand over no others. tests/support/hand_offs.py is the evidence: run it in full on
// every supported torch before widening this.
bool is_in_envelope(const Pass& pass, const StockLayer& layer);

// The passes that stock gets wrong even in usual layers. They stay ours under `enable()`
// too.
bool is_known_wrong(const Pass& pass);

}  // namespace tpe
