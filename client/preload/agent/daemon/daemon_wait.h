#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "common/os/job_environment.h"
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

// Makes such a call, and gives it up if the daemon has not answered within `limit`.
membroker_status CallWithin(Duration limit, absl::FunctionRef<membroker_status()> call);

// The line to print when the wait for the daemon has become long.
std::string WaitingForDaemonLine(const JobEnvironment& job);

// Starts the daemon if it is one that is started on demand, and returns once it answers.
void StartDaemonIfOnDemand(const JobEnvironment& job);

// Connects to the job, and waits up to `wait` for a daemon. PermissionDenied means that this
// process can never reach the daemon, or may not join the job.
absl::StatusOr<membroker_client*> ConnectWithin(const JobEnvironment& job, Duration wait);

}  // namespace mb::preload
