// Drops the taps that meet only zeros. On a causal video layer's first frame that is two of three.
#pragma once

#include <optional>

#include "plan/conv.h"

namespace tpe::cpu {

// A plan without the taps that fall wholly on zero padding, and how far its weight starts from the
// given one, in elements. A weight gradient keeps all its taps.
struct Trimmed {
  explicit Trimmed(const ConvPlan& whole);

  ConvPlan plan;
  Index first_weight = 0;
  bool has_fewer_taps = false;
};

// Causal video models prepend their zero frames themselves. If the input of a plain layer starts
// with such frames, and taps meet nothing else, this is the same call with the frames as padding.
std::optional<std::pair<ConvPlan, ConvData>> without_zero_frames(const ConvPlan& plan,
                                                                 const ConvData& data);

}  // namespace tpe::cpu
