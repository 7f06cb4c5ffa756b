// What the kernels need from their caller. Each kernel only queues work on a stream, so it can be
// captured in a graph. No sum uses atomics, and the order of each depends on the plan alone.
#pragma once

#include "plan/common.h"

namespace tpe::cuda {

constexpr int kThreads = 256;  // Of every block.
// A block's shared memory on any GPU, and on every GPU that has `Abilities::tensor_cores`.
constexpr int kUsualSharedBytes = 48 * 1024, kMostSharedBytes = 99 * 1024;

// The stream's device must be the current one.
class Context {
 public:
  virtual void* stream() const = 0;
  // Device memory, aligned to 16 bytes, for the work that this call queues.
  virtual void* workspace(Index bytes) = 0;

 protected:
  ~Context() = default;
};

}  // namespace tpe::cuda
