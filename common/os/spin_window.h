#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "common/base/clock.h"

namespace mb {

// A short time in which a thread that expects work spins, yielding its CPU, rather than sleeps.
// Waking a thread on an idle CPU costs about as much as a driver call, and the waker pays too.
// But on a busy CPU a yield gives away a whole time slice, where a sleeper would be woken at once.
// So a yield that comes back late keeps the window shut for a hundred times as long.
// Threads: any.
class SpinWindow {
 public:
  explicit SpinWindow(Duration length, const Clock& clock = SystemClock())
      : length_(length), clock_(clock) {}

  void Open() {
    if (const Instant now = clock_.Now(); now >= shut_until_.load()) until_ = now + length_;
  }
  bool active() const { return clock_.Now() < until_.load(); }

  void Yield() {
    const Instant before = clock_.Now();
    std::this_thread::yield();
    const Duration taken = clock_.Now() - before;
    if (taken < kLate) return;
    shut_until_ = before + std::min(taken * 100, kLongestShut);
    until_ = Instant();
  }

 private:
  static constexpr Duration kLate = std::chrono::microseconds(500);
  static constexpr Duration kLongestShut = std::chrono::seconds(1);

  const Duration length_;
  const Clock& clock_;
  std::atomic<Instant> until_{};
  std::atomic<Instant> shut_until_{};
};

}  // namespace mb
