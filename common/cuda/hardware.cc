#include "common/cuda/hardware.h"

#include <unistd.h>

#include <array>
#include <cerrno>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/uuid.h"

namespace mb {
namespace {

// Values of CUdevice_attribute that the cuda.h of CUDA 12.0 lacks.
constexpr int kNumaConfig = 130;
constexpr int kNumaId = 131;
constexpr int kMpsEnabled = 133;

}  // namespace

absl::StatusOr<int> AttributeOrZero(const Driver& driver, CUdevice device, int attribute) {
  int value = 0;
  const CUresult result =
      driver.DeviceGetAttribute(&value, static_cast<CUdevice_attribute>(attribute), device);
  if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE) return 0;
  MB_RETURN_IF_ERROR(driver.Check(result, "cuDeviceGetAttribute"));
  return value;
}

absl::StatusOr<GpuIdentity> IdentifyGpu(const Driver& driver, CUdevice device) {
  GpuIdentity gpu;
  MB_ASSIGN_OR_RETURN(gpu.uuid, driver.Uuid(device));
  std::array<char, 256> name{};
  MB_RETURN_IF_ERROR(
      driver.Check(driver.DeviceGetName(name.data(), name.size() - 1, device), "cuDeviceGetName"));
  gpu.name = Printable(name.data());
  // CUDA has no attribute for this, but calls an instance "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
  if (absl::StrContains(gpu.name, " MIG ")) gpu.uuid.replace(0, 3, "MIG");

  MB_ASSIGN_OR_RETURN(const int integrated,
                      AttributeOrZero(driver, device, CU_DEVICE_ATTRIBUTE_INTEGRATED));
  gpu.integrated = integrated != 0;
  MB_ASSIGN_OR_RETURN(const int is_numa_node, AttributeOrZero(driver, device, kNumaConfig));
  if (is_numa_node != 0) {
    MB_ASSIGN_OR_RETURN(gpu.numa_node, AttributeOrZero(driver, device, kNumaId));
  }
  MB_ASSIGN_OR_RETURN(const int mps, AttributeOrZero(driver, device, kMpsEnabled));
  gpu.through_mps = mps != 0;
  return gpu;
}

absl::StatusOr<CUcomputemode> ReadComputeMode(const Driver& driver, CUdevice device,
                                              const std::optional<NvmlDevice>& nvml) {
  // NVML comes first because CUDA does not promise that its attribute follows a change.
  if (const auto mode = nvml ? nvml->ComputeMode() : std::nullopt) return *mode;
  MB_ASSIGN_OR_RETURN(const int mode,
                      AttributeOrZero(driver, device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE));
  return static_cast<CUcomputemode>(mode);
}

const char* ComputeModeName(CUcomputemode mode) {
  if (mode == CU_COMPUTEMODE_DEFAULT) return "default";
  return mode == CU_COMPUTEMODE_PROHIBITED ? "prohibited" : "exclusive-process";
}

std::string DescribeBarredDeviceFile() {
  // WSL2 has /dev/dxg in place of the first two, and Jetson has the last two.
  for (const char* file :
       {"/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/dxg", "/dev/nvmap", "/dev/nvgpu/igpu0/ctrl"}) {
    if (access(file, R_OK) == 0 || errno == ENOENT) continue;
    // EPERM comes from the cgroup's list of devices, and EACCES from the file's mode.
    const char* remedy = errno == EPERM
                             ? "allow it in the container, or with DeviceAllow= under systemd"
                             : "join the group that owns it (SupplementaryGroups= under systemd)";
    return absl::StrFormat("uid %d may not open %s; %s", getuid(), file, remedy);
  }
  return "";
}

std::string ResetSteps(const std::string& uuid) {
  return absl::StrFormat(
      "to reset the GPU, end the programs on it, stop the daemon (`sudo systemctl stop "
      "membroker.socket membroker`, or SIGTERM if it is not that service), run `sudo nvidia-smi -r "
      "-i %s`, and start the daemon again (`sudo systemctl start membroker.socket membroker`)",
      IsMigUuid(uuid) ? "INDEX_OF_ITS_GPU" : uuid);
}

}  // namespace mb
