#pragma once

#include <string>
#include <vector>

#include "client/cli/doctor/checklist.h"

// The checks of `membroker doctor` that ask what kind of GPUs the node has, and how they are set
// up. They call the driver and NVML, so run them through Checklist::Run.
namespace mb::cli {

// Warns of each GPU and MIG instance whose UUID is not among `served`.
Finding CheckAllGpusServed(const std::vector<std::string>& served);

// Reports what is unusual about the GPUs that this process sees: compute modes, MPS, MIG, and
// memory that is shared with the host.
Finding CheckGpuModes();

}  // namespace mb::cli
