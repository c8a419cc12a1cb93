#include "daemon/device/sampler.h"

#include <chrono>
#include <utility>

namespace mb::device {

Sampler::Sampler(const Worker& worker, Duration interval, Deliver deliver)
    : worker_(worker),
      interval_(interval),
      deliver_(std::move(deliver)),
      thread_([this] { Run(); }) {}

Sampler::~Sampler() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Sampler::RequestSample() {
  const std::lock_guard lock(mutex_);
  ++requests_;
  changed_.notify_one();
}

void Sampler::Run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, interval_, [this] { return stopping_ || requests_ > 0; });
    if (stopping_) return;
    const size_t requests = std::exchange(requests_, 0);
    lock.unlock();

    const absl::StatusOr<core::DeviceSample> sample = worker_.Sample();
    if (requests == 0) deliver_(sample, /*asked=*/false);
    for (size_t i = 0; i < requests; ++i) deliver_(sample, /*asked=*/true);
  }
}

}  // namespace mb::device
