#pragma once

#include "absl/status/status.h"
#include "common/base/clock.h"

// SIGINT, SIGTERM and SIGHUP, whichever thread they reach, and even if the parent ignored the first
// two. The state is the process's.
namespace mb::cli {

// From now on an interrupt writes `line`, which must be a literal, and exits with 1.
absl::Status ExitOnInterrupt(const char* message);

// From now on an interrupt is only noted.
absl::Status CatchInterrupts();

// Readable for good once an interrupt was noted.
int InterruptDescriptor();

// Returns early, with true, if an interrupt was or gets noted.
bool AwaitInterrupt(Duration span);

}  // namespace mb::cli
