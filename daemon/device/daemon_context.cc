#include "daemon/device/daemon_context.h"

#include "common/base/status_macros.h"

namespace mb::device {

absl::Status DaemonContext::BeginUse() {
  const std::lock_guard lock(mutex_);
  if (context_ == nullptr) {
    CUcontext context = nullptr;
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.PrimaryCtxRetain(&context, device_), "cuDevicePrimaryCtxRetain"));
    context_ = context;
  }
  ++uses_;
  return absl::OkStatus();
}

void DaemonContext::EndUse() {
  const std::lock_guard lock(mutex_);
  --uses_;
}

absl::Status DaemonContext::DestroyIfUnused() {
  const std::lock_guard lock(mutex_);
  if (context_ == nullptr || uses_ > 0) return absl::OkStatus();
  MB_RETURN_IF_ERROR(
      driver_.Check(driver_.PrimaryCtxRelease(device_), "cuDevicePrimaryCtxRelease"));
  context_ = nullptr;
  return absl::OkStatus();
}

}  // namespace mb::device
