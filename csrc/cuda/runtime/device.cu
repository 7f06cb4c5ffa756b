#include <map>
#include <mutex>

#include "cuda/runtime/device.h"
#include "cuda/runtime/status.h"

namespace tpe::cuda {
namespace {

// Every file is built for the same architectures, so what holds for this kernel holds for all.
__global__ void probe_kernel() {}

Abilities probe() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  // A full device may have room later, so that answer is not kept.
  if (status == cudaErrorMemoryAllocation) check_status(status, "loading its kernels");
  if (status != cudaSuccess) return {cudaGetErrorString(status)};
  // A new GPU may be running code that was written for an older one, which this version names.
  return {"", attributes.ptxVersion >= 80};
}

// They are never destroyed, since threads may outlive the library's statics.
std::mutex& mutex = *new std::mutex;
std::map<int, Abilities>& known = *new std::map<int, Abilities>;

class Event {
 public:
  Event() { check_status(cudaEventCreate(&handle), "making an event"); }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(handle); }

  void record(void* stream) {
    check_status(cudaEventRecord(handle, static_cast<cudaStream_t>(stream)), "timing a kernel");
  }

  cudaEvent_t handle;
};

}  // namespace

const Abilities& abilities(int device) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = known.find(device);
  return found != known.end() ? found->second : known.emplace(device, probe()).first->second;
}

void forget_abilities() { known.clear(); }

void check_device() {
  // Unlike a query of the stream, this is allowed while a graph is being captured.
  size_t free, total;
  const cudaError_t status = cudaMemGetInfo(&free, &total);
  if (status != cudaErrorMemoryAllocation) check_status(status, "allocating a tensor");
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus capture;
  // The default stream answers with an error while another stream's capture holds it.
  return cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture) != cudaSuccess ||
         capture != cudaStreamCaptureStatusNone;
}

double seconds_on(void* stream, const std::function<void()>& work) {
  Event start, end;
  start.record(stream);
  work();
  end.record(stream);
  check_status(cudaEventSynchronize(end.handle), "timing a kernel");
  float milliseconds;
  check_status(cudaEventElapsedTime(&milliseconds, start.handle, end.handle), "timing a kernel");
  return milliseconds / 1e3;
}

}  // namespace tpe::cuda
