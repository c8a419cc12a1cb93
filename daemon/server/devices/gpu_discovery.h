#pragma once

#include "common/base/clock.h"
#include "daemon/device/device.h"

// Finds the GPUs at start-up, without hanging for ever if the driver does.
namespace mb::server {

// Whether SIGTERM or SIGINT has come, and is pending because it is blocked.
bool StopIsPending();

// Returns device::FindCudaDevices(). If that takes three times `driver_timeout`, or the daemon is
// told to stop meanwhile, it ends the process instead, since nothing can be cleaned up under a call
// that hangs.
absl::StatusOr<device::Devices> FindGpusOrExit(Duration driver_timeout);

}  // namespace mb::server
