// Runs a grid one block at a time, with a coroutine for each thread. A thread runs alone from one
// barrier to the next, but for the instructions that its warp runs together. That is the least
// forgiving schedule that CUDA allows: without a barrier it reads what no other thread has written
// yet, and overwrites what none has read. Blocks take turns in starting from the first thread and
// from the last, so a race in either direction shows.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx, gridDim;

namespace tpe::cuda {
alignas(16) unsigned char shared_bytes[99 * 1024];  // The least that any GPU from sm_80 on has.
}

namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024;
constexpr int kFinished = -1;

// What __builtin_setjmp saves. Unlike swapcontext, it switches without a system call.
using Registers = void* [5];

struct Thread {
  Registers registers;
  bool started;
  int waits_at;  // The line of a barrier, or kFinished.
  // Not null while it waits for its warp, at that line.
  void (*instruction)(void* const*);
  void* operands;
  std::vector<std::pair<uint4*, uint4>> deferred;
};

Thread threads[kMaxThreads];
Registers scheduler;
const std::function<void()>* body;
bool votes, last_votes, backwards;
std::mutex one_grid;
std::map<void*, size_t> allowed_shared_bytes;

[[gnu::noipa]] void jump(Registers to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void pause_at(int line) {
  Thread& thread = threads[threadIdx.x];
  thread.waits_at = line;
  if (__builtin_setjmp(thread.registers) == 0) jump(scheduler);
}

// A coroutine serves the same thread of every block.
void serve() {
  while (true) {
    (*body)();
    if (!threads[threadIdx.x].deferred.empty()) stop("a thread ended with a copy in flight");
    pause_at(kFinished);
  }
}

[[gnu::noipa]] void start() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

[[gnu::noipa]] void resume(Thread& thread) {
  if (__builtin_setjmp(scheduler) != 0) return;
  if (thread.started) jump(thread.registers);
  thread.started = true;
  start();
}

void check_together(unsigned first, unsigned count) {
  const Thread& leader = threads[first];
  for (unsigned t = first; t < first + count; ++t) {
    if (threads[t].waits_at == leader.waits_at && threads[t].instruction == leader.instruction) {
      continue;
    }
    stop("divergent threads: " + std::to_string(first) + " and " + std::to_string(t) +
         " are at lines " + std::to_string(leader.waits_at) + " and " +
         std::to_string(threads[t].waits_at));
  }
}

// Takes a warp to its next barrier.
void run_warp(unsigned first) {
  while (true) {
    void* lanes[32];
    for (unsigned lane = 0; lane < 32; ++lane) {
      threadIdx.x = first + (backwards ? 31 - lane : lane);
      resume(threads[threadIdx.x]);
      lanes[threadIdx.x - first] = threads[threadIdx.x].operands;
    }
    check_together(first, 32);
    if (!threads[first].instruction) return;
    threads[first].instruction(lanes);
  }
}

void run_block(unsigned size) {
  backwards = !backwards;
  do {
    for (unsigned t = 0; t < size; t += 32) run_warp(backwards ? size - 32 - t : t);
    check_together(0, size);
    last_votes = std::exchange(votes, false);
  } while (threads[0].waits_at != kFinished);
}

}  // namespace

// The GPU as the tests would have it. cuda_cases.py has the same fields.
struct Pretence {
  int status = 0;  // What every call of the runtime gives.
  int ptx_version = 80, capturing = 0;
  int idles = 0;                            // Whether a launch succeeds and does nothing.
  int launches = 0, waits = 0, probes = 0;  // Counts.
  // What the clock says of a stretch: with no launch of ours, with only our pads, or with more.
  double stock_milliseconds = 1, pad_milliseconds = 1, our_milliseconds = 1;
};
extern "C" {
[[gnu::visibility("default")]] Pretence pretence;
}

void stop(const std::string& message) {
  std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
}

// The kernels that sum or transpose use shared memory, and the pads do not.
struct Launches {
  int all, shared;
};
static Launches launches;

static cudaError_t status() { return static_cast<cudaError_t>(pretence.status); }

const char* cudaGetErrorString(cudaError_t status) {
  thread_local std::string text;
  text = "status " + std::to_string(status);
  return text.c_str();
}

cudaError_t cudaMemGetInfo(size_t*, size_t*) { return status(); }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* capture) {
  *capture = static_cast<cudaStreamCaptureStatus>(pretence.capturing);
  return status();
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new Launches, cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return *event = launches, status(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return ++pretence.waits, status(); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = end->all == start->all         ? pretence.stock_milliseconds
                  : end->shared == start->shared ? pretence.pad_milliseconds
                                                 : pretence.our_milliseconds;
  return status();
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  ++pretence.probes;
  attributes->ptxVersion = pretence.ptx_version;
  return status();
}

cudaError_t allow_shared_bytes(void* kernel, int bytes) {
  if (bytes > static_cast<int>(sizeof tpe::cuda::shared_bytes))
    return cudaErrorInvalidConfiguration;
  const std::lock_guard lock(one_grid);
  allowed_shared_bytes[kernel] = bytes;
  return status();
}

void run_in_warp(void (*instruction)(void* const*), void* operands, int line) {
  Thread& thread = threads[threadIdx.x];
  thread.instruction = instruction, thread.operands = operands;
  pause_at(line);
  thread.instruction = nullptr;
}

void defer_store(uint4* to, const uint4& value) {
  threads[threadIdx.x].deferred.emplace_back(to, value);
}

void finish_stores() {
  for (const auto& [to, value] : threads[threadIdx.x].deferred) *to = value;
  threads[threadIdx.x].deferred.clear();
}

void check_shared(const void* pointer, bool is_shared) {
  using tpe::cuda::shared_bytes;
  const auto offset =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(shared_bytes);
  if ((offset < sizeof shared_bytes) != is_shared) stop("an address is in the wrong state space");
}

int __syncthreads_or(int predicate, int line) {
  votes |= predicate != 0;
  pause_at(line);
  return last_votes;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, void* kernel,
                     const std::function<void()>& thread) {
  using tpe::cuda::shared_bytes;
  const std::lock_guard lock(one_grid);
  const auto outside = [](size_t value, size_t most) { return value < 1 || value > most; };
  if (outside(config.gridDim.x, INT32_MAX) || outside(config.gridDim.y, 65535) ||
      outside(config.blockDim.x, kMaxThreads) || config.blockDim.x % 32 != 0 ||
      config.dynamicSmemBytes > std::max<size_t>(48 * 1024, allowed_shared_bytes[kernel])) {
    return cudaErrorInvalidConfiguration;
  }
  if (status() != cudaSuccess) return status();
  ++pretence.launches, ++launches.all, launches.shared += config.dynamicSmemBytes > 0;
  if (pretence.idles) return cudaSuccess;
  body = &thread;
  gridDim = config.gridDim;
  __asan_poison_memory_region(shared_bytes, sizeof shared_bytes);
  __asan_unpoison_memory_region(shared_bytes, config.dynamicSmemBytes);
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
      std::memset(shared_bytes, 0xff, config.dynamicSmemBytes);  // NaN in every number type.
      run_block(config.blockDim.x);
    }
  }
  return cudaSuccess;
}
