#pragma once

#include <functional>
#include <memory>

#include "common/base/clock.h"

namespace mb::memory {

// Calls a function at intervals on a thread of the library, on behalf of a thread that is blocked.
// A heap's request that waits at the daemon uses it to notice room in the heap itself, so that the
// heap's fast path need not know who waits.
// Threads: one owns it. `poll` never runs after Stop, so it may refer to that thread's stack.
class Poller {
 public:
  // Calls `poll` after each `pause`, until it returns true.
  Poller(Duration pause, std::function<bool()> poll);
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() { Stop(); }

  // Waits for a call of `poll` that is under way, and tells whether one returned true.
  bool Stop();

 private:
  struct State;

  const std::shared_ptr<State> state_;
};

}  // namespace mb::memory
