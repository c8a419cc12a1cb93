#pragma once

#include <cuda.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"

// NVML, NVIDIA's management library. It is loaded with dlopen at its first use, and stays loaded.
// It needs no CUDA context, and ignores CUDA_VISIBLE_DEVICES.
namespace mb {

// One GPU or MIG instance.
// Threads: any.
class NvmlDevice {
 public:
  // Nothing if NVML is missing or does not know the device.
  static std::optional<NvmlDevice> Find(const std::string& uuid);
  // The UUID of each GPU that NVML can reach, or of its instances if it is in MIG mode.
  static std::vector<std::string> ListUuids();

  // Unavailable if NVML says that the GPU is lost, and another error if it fails.
  absl::StatusOr<Bytes> FreeMemory() const;
  // By pid, MPS clients included. Empty if NVML will not tell.
  std::map<uint32_t, Bytes> MemoryByProcess() const;
  bool HasMpsClients() const;
  // Nothing if NVML will not tell, as for a MIG instance.
  std::optional<CUcomputemode> ComputeMode() const;

 private:
  explicit NvmlDevice(void* handle) : handle_(handle) {}

  void* handle_;
};

}  // namespace mb
