#pragma once

#include <algorithm>
#include <chrono>

#include "common/base/clock.h"

namespace mb {

// The milliseconds until `until`, rounded up, for poll and epoll_wait. At most an hour.
inline int PollTimeout(Instant until) {
  const Instant now = SystemClock().Now();
  if (until <= now) return 0;
  const Duration span = std::min<Duration>(until - now, std::chrono::hours(1));
  return static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(span).count());
}

}  // namespace mb
