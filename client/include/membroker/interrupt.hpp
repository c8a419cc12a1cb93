// Giving up a wait.

#pragma once

#include <functional>
#include <utility>

#include "membroker/interrupt.h"

namespace membroker {

// While it lasts, the waits of the thread that made it ask `interrupted` about every 20 ms. If that
// answers true, the waiting call throws an Error with MEMBROKER_ERROR_CANCELLED, and charges
// nothing. Destroy it in the same thread, which restores the check before it.
//
//   const InterruptScope scope([&] { return stop_token.stop_requested(); });
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> interrupted)
      : interrupted_(std::move(interrupted)),
        outer_(membroker_set_interrupt_check({interrupted_ ? Ask : nullptr, &interrupted_})) {}
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope() { membroker_set_interrupt_check(outer_); }

 private:
  // A check that throws has interrupted the wait.
  static int32_t Ask(void* user) noexcept {
    try {
      return (*static_cast<std::function<bool()>*>(user))() ? 1 : 0;
    } catch (...) {
      return 1;
    }
  }

  std::function<bool()> interrupted_;
  membroker_interrupt_check outer_;
};

}  // namespace membroker
