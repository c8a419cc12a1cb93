#pragma once

#include <chrono>
#include <thread>

#include "common/base/clock.h"

namespace mb::test {

// How long a test waits for something that must happen. Generous, since only a failure takes it.
inline constexpr Duration kPatience = std::chrono::seconds(30);

// Polls until `predicate` holds; false if it still does not after `timeout`.
template <typename Predicate>
[[nodiscard]] bool Eventually(Predicate predicate, Duration timeout = kPatience) {
  const Instant deadline = After(std::chrono::steady_clock::now(), timeout);
  while (!predicate()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace mb::test
