#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "membroker/client.h"

// How the agent sits out a daemon that is away.
namespace mb::preload {

// What the library gives a call that names no wait.
inline constexpr Duration kShortAbsence = std::chrono::seconds(5);
// A little over the second after which the daemon refuses a job that waits for itself.
inline constexpr Duration kLongWait = std::chrono::milliseconds(1100);

// Whether a call failed for want of a daemon, or was given up while it waited for one.
inline bool WasAway(membroker_status status) {
  return status == MEMBROKER_ERROR_NO_DAEMON || status == MEMBROKER_ERROR_CANCELLED;
}

// Makes a call that does not ask for memory. It is given up at once if the daemon is away.
membroker_status UnlessAway(absl::FunctionRef<membroker_status()> call);

// The line for a wait that has become long.
std::string AbsenceLine();

// Connects to $MEMBROKER_DOMAIN, and waits up to `wait` for a daemon. The threads that this starts
// take no signal, and the caller takes its own meanwhile.
absl::StatusOr<membroker_client*> ConnectWithin(Duration wait, bool quiet);

}  // namespace mb::preload
