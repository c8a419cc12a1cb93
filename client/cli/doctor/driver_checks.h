#pragma once

#include "client/cli/doctor/checklist.h"

// The checks of `membroker doctor` that load the CUDA driver and NVML and see whether they work.
// Either may hang on a broken driver, so call them through Checklist::Run.
namespace mb::cli {

Finding CheckDriver();
Finding CheckNvml();

}  // namespace mb::cli
