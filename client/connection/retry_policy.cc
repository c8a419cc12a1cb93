#include "client/connection/retry_policy.h"

#include <algorithm>
#include <thread>

#include "client/connection/interrupt.h"
#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"

namespace mb::connection {
namespace {

// Short enough for an exit, which waits a second for the library's threads.
constexpr std::chrono::milliseconds kLongestCheckInterval{250};

}  // namespace

Instant RetryPolicy::ReconnectDeadline(Instant deadline) {
  const Instant now = SystemClock().Now();
  return deadline > now ? deadline : now + kDefaultReconnectWait;
}

Instant RetryPolicy::AnswerDeadline() const {
  return std::max(reconnect_by, After(std::max(queued_until, SystemClock().Now()), answer_timeout));
}

absl::Status RetryPolicy::CheckKeepWaiting(const absl::Status& cause) const {
  if (SystemClock().Now() >= reconnect_by || stream::ExitGuard::Exiting()) return cause;
  if (withdrawn && withdrawn()) return cause;
  const Interruptible waiting;
  return CheckInterrupt();
}

Instant RetryPolicy::NextCheck() const {
  const Interruptible waiting;
  return std::min(
      {reconnect_by, NextInterruptCheck(), SystemClock().Now() + kLongestCheckInterval});
}

absl::Status RetryPolicy::SleepBeforeRetry(const absl::Status& cause) const {
  MB_RETURN_IF_ERROR(CheckKeepWaiting(cause));
  std::this_thread::sleep_until(std::min(reconnect_by, SystemClock().Now() + kCheckPeriod));
  return absl::OkStatus();
}

}  // namespace mb::connection
