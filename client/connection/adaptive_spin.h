#pragma once

#include <algorithm>
#include <chrono>

#include "common/base/clock.h"

namespace mb::connection {

// Spins briefly for an answer before its thread sleeps. Most answers come sooner than a sleeping
// thread wakes, and waking it would also cost the daemon's one thread. Spins that fail, as when the
// daemon needs this very CPU, become ever rarer. They never yield, since a busy machine would then
// keep the CPU for a whole time slice.
// Threads: one at a time.
class AdaptiveSpin {
 public:
  static constexpr Duration kLength = std::chrono::microseconds(200);
  static constexpr int kMostSkips = 255;

  // Whether `ready` has returned true. If not, the caller has to wait for that in another way.
  template <typename Ready>
  bool Until(const Clock& clock, const Ready& ready) {
    if (skips_left_ > 0) {
      --skips_left_;
      return false;
    }
    for (const Instant end = clock.Now() + kLength; clock.Now() < end;) {
      if (!ready()) continue;
      skips_after_failure_ /= 2;
      return true;
    }
    skips_left_ = skips_after_failure_;
    skips_after_failure_ = std::min(2 * skips_after_failure_ + 1, kMostSkips);
    return false;
  }

 private:
  int skips_left_ = 0;
  int skips_after_failure_ = 0;
};

}  // namespace mb::connection
