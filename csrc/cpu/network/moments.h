// The mean and the variance of a dense tensor, over all positions of some channels.
#pragma once

#include "cpu/network/program.h"

namespace tpe::cpu {

// Each has an entry for every sample and channel, which is that of the channel's group.
struct GroupMoments {
  std::vector<double> means, variances;
};

GroupMoments group_moments(const Value& value, const void* data, Index groups, bool with_variances);

}  // namespace tpe::cpu
