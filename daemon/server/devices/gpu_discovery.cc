#include "daemon/server/devices/gpu_discovery.h"

#include <csignal>
#include <cstdlib>
#include <future>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/base/log.h"
#include "daemon/device/cuda_device.h"

namespace mb::server {

bool StopIsPending() {
  sigset_t pending;
  sigpending(&pending);
  return sigismember(&pending, SIGTERM) == 1 || sigismember(&pending, SIGINT) == 1;
}

absl::StatusOr<device::Devices> FindGpusOrExit(Duration driver_timeout) {
  // Without persistence mode, cuInit brings up one GPU after another.
  const Duration time_limit = std::min(driver_timeout, Duration::max() / 3) * 3;
  constexpr Duration kStep = std::chrono::milliseconds(20);
  auto found = std::async(std::launch::async, device::FindCudaDevices);
  for (Duration waited = kStep; found.wait_for(kStep) != std::future_status::ready;
       waited += kStep) {
    if (StopIsPending()) {
      LogInfo("shutting down before the NVIDIA driver has answered");
      std::_Exit(EXIT_SUCCESS);
    }
    if (waited < time_limit) continue;
    LogError(
        absl::StrFormat("the NVIDIA driver has not listed its GPUs within %s; see `nvidia-smi` and "
                        "`dmesg`, leave a "
                        "GPU that hangs out with CUDA_VISIBLE_DEVICES, or raise driver_timeout",
                        FormatDuration(time_limit)));
    std::_Exit(EXIT_FAILURE);
  }
  return found.get();
}

}  // namespace mb::server
