#pragma once

#include "client/cli/doctor/checklist.h"

// The doctor's checks of NVIDIA's libraries. Either may hang.
namespace mb::cli {

Finding CheckDriver();
Finding CheckNvml();

}  // namespace mb::cli
