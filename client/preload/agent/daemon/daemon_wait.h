#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "membroker/client.h"

// What the agent does while the daemon is away, such as during its restart.
namespace mb::preload {

// Whether a call failed for want of a daemon, or was given up while it waited for one.
inline bool DaemonWasAway(membroker_status status) {
  return status == MEMBROKER_ERROR_NO_DAEMON || status == MEMBROKER_ERROR_CANCELLED;
}

// Makes a library call that does not ask for memory. If the daemon is away, the call fails at once
// instead of waiting for it.
membroker_status CallUnlessDaemonAway(absl::FunctionRef<membroker_status()> call);

// The line to print when the wait for the daemon has become long.
std::string WaitingForDaemonLine();

// Connects to the domain in $MEMBROKER_DOMAIN, and waits up to `wait` for a daemon.
absl::StatusOr<membroker_client*> ConnectWithin(Duration wait, bool quiet);

}  // namespace mb::preload
