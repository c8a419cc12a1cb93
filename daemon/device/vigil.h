#pragma once

#include <atomic>
#include <chrono>

#include "common/base/clock.h"

namespace mb::device {

// A short time for which a thread that expects work yields its core rather than sleeps. Waking a
// thread on an idle core costs about as much as a driver call, and a handover takes several wakes.
// Threads: any.
class Vigil {
 public:
  void Begin() { until_ = SystemClock().Now() + kLength; }
  bool lasts() const { return SystemClock().Now() < until_.load(); }

 private:
  static constexpr Duration kLength = std::chrono::milliseconds(2);

  std::atomic<Instant> until_{};
};

}  // namespace mb::device
