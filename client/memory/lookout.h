#pragma once

#include <functional>
#include <memory>

#include "common/base/clock.h"

namespace mb::memory {

// Looks for something at intervals on a thread of the library, on behalf of a thread that is
// blocked. Polling spares the heap's warm path any knowledge of who waits.
// Threads: one owns it. `look` never runs after Stop, so it may refer to that thread's stack.
class Lookout {
 public:
  // Calls `look` after each `pause`, until it returns true.
  Lookout(Duration pause, std::function<bool()> look);
  Lookout(const Lookout&) = delete;
  Lookout& operator=(const Lookout&) = delete;
  ~Lookout() { Stop(); }

  // Waits for a call of `look` that is under way, and tells whether one returned true.
  bool Stop();

 private:
  struct State;

  const std::shared_ptr<State> state_;
};

}  // namespace mb::memory
