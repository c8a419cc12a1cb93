#pragma once

#include <optional>
#include <string>

#include "daemon/device/device.h"

namespace mb::device {

// Reads one GPU's free memory and its use by process from NVML, NVIDIA's management library. The
// library is loaded with dlopen, and stays loaded.
// Threads: any.
class NvmlDevice {
 public:
  // Nothing if NVML is missing or does not know the GPU.
  static std::optional<NvmlDevice> Find(const std::string& uuid);

  // Unavailable if NVML says that the GPU is lost, and another error if it fails.
  absl::StatusOr<MemoryReading> Read() const;

 private:
  explicit NvmlDevice(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace mb::device
