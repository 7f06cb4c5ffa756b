// Decides which steps of a program run as chains, and cuts those into bands.
#pragma once

#include "cpu/network/plan.h"

namespace tpe::cpu {

std::vector<Stage> cut_into_stages(const Program& program, const std::vector<Choice>& choices,
                                   const Selector& select);

}  // namespace tpe::cpu
