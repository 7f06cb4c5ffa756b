// Questions about the current device and its streams.
#pragma once

#include <functional>
#include <string>

#include "plan/common.h"

namespace tpe::cuda {

struct Abilities {
  // Why none of our code can run there, as with an old driver. Empty if it can.
  std::string obstacle;
  // Whether our code for it has the instructions of cuda/arch.
  bool tensor_cores = false;
};

// `device` must be the current one. The runtime is asked once for each.
const Abilities& abilities(int device);
// For tests, while no other thread makes a call.
void forget_abilities();

// Throws if the current device has a fault other than a lack of memory, such as an earlier kernel's
// failed assertion, after which every allocation fails too.
void check_device();

bool is_capturing(void* stream);

// The seconds that the stream spends on what `work` queues. It waits for that stream alone.
double seconds_on(void* stream, const std::function<void()>& work);

}  // namespace tpe::cuda
