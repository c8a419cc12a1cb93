// Cancelling a call that is waiting for memory, the daemon or a shared buffer.

#pragma once

#include <functional>
#include <utility>

#include "membroker/interrupt.h"

namespace membroker {

// While an InterruptScope exists, the waits of the thread that made it call `interrupted` about
// every 20 ms. If that returns true, the waiting call throws an Error with
// MEMBROKER_ERROR_CANCELLED, and charges nothing. Destroy the scope in the same thread, which
// restores the previous check.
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
