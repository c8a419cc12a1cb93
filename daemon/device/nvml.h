#pragma once

#include <optional>
#include <string>

#include "daemon/device/device.h"

namespace mb::device {

// One GPU as NVML sees it. The library is loaded with dlopen, and stays loaded.
// Threads: any.
class NvmlDevice {
 public:
  // Nothing if NVML is missing or does not know the GPU.
  static std::optional<NvmlDevice> Find(const std::string& uuid);

  // Unavailable if NVML says that the GPU is lost, and another error if it fails.
  absl::StatusOr<Reading> Read() const;

 private:
  explicit NvmlDevice(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace mb::device
