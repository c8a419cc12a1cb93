#pragma once

#include <atomic>
#include <chrono>

#include "common/base/clock.h"

namespace mb::device {

// A window of 2 ms in which a thread that expects work spins, yielding its CPU, rather than sleeps.
// Waking a thread on an idle CPU costs about as much as a driver call, and moving memory from one
// client to another takes several wake-ups.
// Threads: any.
class SpinWindow {
 public:
  void Open() { until_ = SystemClock().Now() + kLength; }
  bool active() const { return SystemClock().Now() < until_.load(); }

 private:
  static constexpr Duration kLength = std::chrono::milliseconds(2);

  std::atomic<Instant> until_{};
};

}  // namespace mb::device
