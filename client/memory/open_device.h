#pragma once

#include "absl/status/statusor.h"
#include "client/memory/client.h"
#include "common/base/clock.h"

namespace mb::memory {

// Devices::Open, for a caller that may be the first to need the process's CUDA context. If the
// driver has no room for one, this asks the daemon for that room as a request would, and takes the
// time that it queues off `wait`.
absl::StatusOr<Mapper*> OpenDevice(const Client& client, DeviceIndex device, Duration& wait);

}  // namespace mb::memory
