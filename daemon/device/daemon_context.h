#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>

#include "absl/status/statusor.h"
#include "common/cuda/driver.h"

namespace mb::device {

// The daemon's CUDA context on one GPU. Its first use makes it, and it outlasts its last use,
// since making one is slow. Destroying it frees every ipc segment, so each of those is a use.
// Threads: any.
class DaemonContext {
 public:
  DaemonContext(const Driver& driver, CUdevice device) : driver_(driver), device_(device) {}

  // Makes the context if there is none. After a success, get() is valid until EndUse().
  absl::Status BeginUse();
  void EndUse();
  absl::Status DestroyIfUnused();
  // Waits while another thread makes the context.
  void AwaitCreation() { const std::lock_guard lock(mutex_); }

  // Null if there is none.
  CUcontext get() const { return context_; }

 private:
  const Driver& driver_;
  const CUdevice device_;
  std::mutex mutex_;
  std::atomic<CUcontext> context_ = nullptr;
  size_t uses_ = 0;
};

}  // namespace mb::device
