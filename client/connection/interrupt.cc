#include "client/connection/interrupt.h"

#include <utility>

namespace mb::connection {
namespace {

thread_local InterruptCheck thread_check;
thread_local bool interruptible = false;

bool Armed() { return interruptible && thread_check.interrupted != nullptr; }

}  // namespace

InterruptCheck SetInterruptCheck(InterruptCheck check) {
  return std::exchange(thread_check, check);
}

Interruptible::Interruptible() : outer_(std::exchange(interruptible, true)) {}

Interruptible::~Interruptible() { interruptible = outer_; }

Instant NextInterruptCheck() { return Armed() ? SystemClock().Now() + kCheckPeriod : kNever; }

absl::Status CheckInterrupt() {
  if (!Armed()) return absl::OkStatus();
  // What the check itself calls is no part of the wait.
  const InterruptCheck check = std::exchange(thread_check, {});
  interruptible = false;
  const bool interrupted = check.interrupted(check.user) != 0;
  interruptible = true;
  thread_check = check;
  return interrupted ? absl::CancelledError("the wait was interrupted") : absl::OkStatus();
}

}  // namespace mb::connection
