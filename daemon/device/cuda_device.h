#pragma once

#include "daemon/device/device.h"

namespace mb::device {

// What a client's context takes. A PyTorch process on an H100 ends up with about 620 MiB.
inline constexpr Bytes kClientContext = MiB(640);

// Every GPU that the process can see, in the order of nvidia-smi unless CUDA_VISIBLE_DEVICES gives
// another. It sets variables of the driver, so call it before starting threads.
absl::StatusOr<Devices> FindCudaDevices();

}  // namespace mb::device
