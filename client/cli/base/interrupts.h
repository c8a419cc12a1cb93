#pragma once

#include "absl/status/status.h"
#include "common/base/clock.h"

// Process-wide handling of interrupts, which are SIGINT, SIGTERM and SIGHUP. It works whichever
// thread a signal reaches. SIGINT and SIGTERM are handled even if the parent process ignored them;
// an ignored SIGHUP stays ignored, as nohup expects.
namespace mb::cli {

// From now on, an interrupt writes `message` to standard error and exits with 1. `message` must be
// a string literal.
absl::Status ExitOnInterrupt(const char* message);

// From now on, an interrupt does not end the process. It is recorded for the two functions below.
absl::Status CatchInterrupts();

// A descriptor for poll(), which becomes readable when an interrupt is recorded, and stays so.
int InterruptDescriptor();

// Sleeps for `span`. Returns true as soon as an interrupt is recorded, or at once if one has been.
bool AwaitInterrupt(Duration span);

}  // namespace mb::cli
