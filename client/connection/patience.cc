#include "client/connection/patience.h"

#include <algorithm>
#include <thread>

#include "client/connection/interrupt.h"
#include "client/stream/process.h"
#include "common/base/status_macros.h"

namespace mb::connection {
namespace {

// Short enough for an exit, which waits a second for the library's threads.
constexpr std::chrono::milliseconds kLongestLook{250};

}  // namespace

Instant Patience::ReturnBy(Instant deadline) {
  const Instant now = SystemClock().Now();
  return deadline > now ? deadline : now + kGrace;
}

Instant Patience::AnswerBy() const {
  return std::max(return_by, After(std::max(queued_until, SystemClock().Now()), silence));
}

absl::Status Patience::Persist(const absl::Status& cause) const {
  if (SystemClock().Now() >= return_by || stream::ExitGuard::Exiting()) return cause;
  if (withdrawn && withdrawn()) return cause;
  const Interruptible waiting;
  return CheckInterrupt();
}

Instant Patience::NextLook() const {
  const Interruptible waiting;
  return std::min({return_by, NextInterruptCheck(), SystemClock().Now() + kLongestLook});
}

absl::Status Patience::Nap(const absl::Status& cause) const {
  MB_RETURN_IF_ERROR(Persist(cause));
  std::this_thread::sleep_until(std::min(return_by, SystemClock().Now() + kCheckPeriod));
  return absl::OkStatus();
}

}  // namespace mb::connection
