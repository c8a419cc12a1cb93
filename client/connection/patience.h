#pragma once

#include <chrono>
#include <functional>

#include "absl/status/status.h"
#include "common/base/clock.h"

namespace mb::connection {

// How long a call that names no wait gives a daemon to come back.
inline constexpr std::chrono::seconds kGrace{5};

// How long one call puts up with a daemon that is away or silent.
struct Patience {
  // Until when a request with this deadline waits for the daemon's return: kGrace if it has passed.
  static Instant ReturnBy(Instant deadline);
  // For a call that names no wait.
  static Patience Usual() { return {.return_by = ReturnBy(Instant())}; }
  // For a call that nobody should be kept waiting for.
  static Patience Brief() { return {.silence = std::chrono::seconds(2)}; }

  // When to give up on an answer to a request that is sent now.
  Instant AnswerBy() const;

  // OK if the call should go on waiting for a daemon that is away. Otherwise `cause`, or Cancelled
  // if the thread's interrupt check says so. Call it with no lock held.
  absl::Status Persist(const absl::Status& cause) const;
  // When to call Persist again.
  Instant NextLook() const;
  // Persist, and then a short sleep.
  absl::Status Nap(const absl::Status& cause) const;

  Instant queued_until{};  // The daemon may sit on the request until then.
  Instant return_by{};
  Duration silence = std::chrono::seconds(30);  // What an answer may take beyond `queued_until`.
  std::function<bool()> withdrawn;              // Ends the wait for a return early.
  std::function<void()> before_send;            // May update the request.
};

}  // namespace mb::connection
