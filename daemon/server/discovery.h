#pragma once

#include "common/base/clock.h"
#include "daemon/device/device.h"

// Starting up beside a driver that may never answer.
namespace mb::server {

// Whether SIGTERM or SIGINT has come while it is blocked.
bool StopIsPending();

// device::FindCudaDevices(), unless that takes three times `driver_timeout` or the daemon is told
// to stop. Both of those end the process, since nothing can be cleaned up under a call that hangs.
absl::StatusOr<device::Devices> FindGpusOrExit(Duration driver_timeout);

}  // namespace mb::server
