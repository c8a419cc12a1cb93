#pragma once

#include <optional>
#include <string>

#include "client/preload/agent/accounting/reservation_tracker.h"

namespace mb::preload {

// The cap and the use of this process's job on the GPU with this UUID. Nothing if it has no cap, or
// if no daemon has ever said. It leaves no thread, connection or client behind, because programs
// ask NVML about GPUs precisely so that they can still fork before they use CUDA. Threads: any,
// also in a forked child.
std::optional<JobUsage> QueryCap(const std::string& uuid);

}  // namespace mb::preload
