#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "daemon/device/worker.h"

namespace mb::device {

// Reads one device's memory use at an interval, and on request, on a thread of its own. The
// core learns from these samples how much memory is in use outside the broker.
// Ownership: borrows the worker.
// Threads: any. `deliver` runs on the sampler's thread.
class Sampler {
 public:
  using Deliver = std::function<void(const absl::StatusOr<core::DeviceSample>&, bool asked)>;

  Sampler(const Worker& worker, Duration interval, Deliver deliver);
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;
  ~Sampler();

  // Each call is answered by one call of `deliver` with `asked` set, for a reading that started
  // after the request.
  void RequestSample();

 private:
  void Run();

  const Worker& worker_;
  const Duration interval_;
  Deliver deliver_;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t requests_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace mb::device
