#include "daemon/device/cuda_device.h"

#include <fcntl.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <optional>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/driver.h"
#include "common/cuda/exportable.h"
#include "daemon/device/nvml.h"

namespace mb::device {
namespace {

// The daemon's own context takes 523 MiB on an H100.
constexpr Bytes kDaemonHeadroom = MiB(768);

class CudaDevice final : public Device {
 public:
  CudaDevice(DeviceInfo info, const Driver& driver, CUdevice device)
      : Device(std::move(info)),
        driver_(driver),
        device_(device),
        properties_(ExportableOn(driver, device)) {}

  absl::Status Start(Backing default_backing) override {
    nvml_ = NvmlDevice::Find(info().uuid);
    return default_backing == Backing::kIpc ? MakeContext() : absl::OkStatus();
  }

  absl::StatusOr<Memory> Allocate(Bytes size, Backing backing) override {
    return backing == Backing::kVmm ? AllocateVmm(size) : AllocateIpc(size);
  }

  absl::Status CreateIpcHandle(Memory& memory) override {
    if (memory.backing == Backing::kVmm) return absl::OkStatus();
    const ScopedContext current(driver_, context_);
    MB_RETURN_IF_ERROR(current.status());
    CUipcMemHandle handle{};
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.IpcGetMemHandle(&handle, memory.handle), "cuIpcGetMemHandle"));
    memory.ipc_handle = {handle.reserved, sizeof handle.reserved};
    return absl::OkStatus();
  }

  absl::StatusOr<UniqueFd> Export(uint64_t handle) override {
    int descriptor = -1;
    const CUresult result =
        driver_.MemExport(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    if (result == CUDA_SUCCESS) return UniqueFd(descriptor);
    // The driver has no code of its own for the likeliest cause.
    if (!UniqueFd(open("/", O_PATH | O_CLOEXEC))) {
      return ErrnoError(errno, "the daemon cannot export a segment");
    }
    return driver_.Check(result, "cuMemExportToShareableHandle");
  }

  absl::Status Release(Memory memory) override {
    if (memory.backing == Backing::kVmm) {
      return driver_.Check(driver_.MemRelease(memory.handle), "cuMemRelease");
    }
    const ScopedContext current(driver_, context_);
    MB_RETURN_IF_ERROR(current.status());
    return driver_.Check(driver_.MemFree(memory.handle), "cuMemFree");
  }

  absl::StatusOr<MemoryReading> Read() override {
    const bool has_context = context_ != nullptr;
    if (nvml_) {
      absl::StatusOr<MemoryReading> reading = nvml_->Read();
      if (reading.ok()) reading->has_context = has_context;
      if (reading.ok() || absl::IsUnavailable(reading.status())) return reading;
    }
    // Without NVML, only a context can tell how much memory is free.
    if (!has_context) MB_RETURN_IF_ERROR(MakeContext());
    const ScopedContext current(driver_, context_);
    MB_RETURN_IF_ERROR(current.status());
    size_t free = 0;
    size_t total = 0;
    MB_RETURN_IF_ERROR(driver_.Check(driver_.MemGetInfo(&free, &total), "cuMemGetInfo"));
    return MemoryReading{.free = Bytes(free)};
  }

 private:
  absl::Status MakeContext() {
    CUcontext context = nullptr;
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.PrimaryCtxRetain(&context, device_), "cuDevicePrimaryCtxRetain"));
    context_ = context;
    return absl::OkStatus();
  }

  absl::StatusOr<Memory> AllocateIpc(Bytes size) {
    if (context_ == nullptr) MB_RETURN_IF_ERROR(MakeContext());
    const ScopedContext current(driver_, context_);
    MB_RETURN_IF_ERROR(current.status());
    CUdeviceptr address = 0;
    MB_RETURN_IF_ERROR(driver_.Check(driver_.MemAlloc(&address, size.count()), "cuMemAlloc"));
    return Memory{.handle = address, .backing = Backing::kIpc};
  }

  absl::StatusOr<Memory> AllocateVmm(Bytes size) {
    CUmemGenericAllocationHandle handle = 0;
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.MemCreate(&handle, size.count(), &properties_, 0), "cuMemCreate"));
    return Memory{.handle = handle};
  }

  const Driver& driver_;
  CUdevice device_;
  const CUmemAllocationProp properties_;
  // Null until it is needed, then kept until exit: releasing it would free every ipc segment.
  std::atomic<CUcontext> context_ = nullptr;
  std::optional<NvmlDevice> nvml_;
};

// Whether the device makes memory in units of a segment, and shares it by descriptors.
absl::StatusOr<bool> HasVmm(const Driver& driver, CUdevice device) {
  const auto check = [&driver](CUresult result, const char* call) {
    const bool lacks = result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE;
    return lacks ? absl::OkStatus() : driver.Check(result, call);
  };
  int exports = 0;
  MB_RETURN_IF_ERROR(
      check(driver.DeviceGetAttribute(
                &exports, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, device),
            "cuDeviceGetAttribute"));
  if (exports == 0) return false;
  const CUmemAllocationProp properties = ExportableOn(driver, device);
  size_t unit = 0;
  MB_RETURN_IF_ERROR(check(
      driver.MemGetAllocationGranularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "cuMemGetAllocationGranularity"));
  return unit != 0 && kSegmentUnit.count() % unit == 0;
}

absl::StatusOr<DeviceInfo> Inspect(const Driver& driver, CUdevice device) {
  MB_ASSIGN_OR_RETURN(std::string uuid, driver.Uuid(device));
  std::array<char, 256> name{};
  MB_RETURN_IF_ERROR(
      driver.Check(driver.DeviceGetName(name.data(), name.size() - 1, device), "cuDeviceGetName"));
  size_t total = 0;
  MB_RETURN_IF_ERROR(driver.Check(driver.DeviceTotalMem(&total, device), "cuDeviceTotalMem"));
  MB_ASSIGN_OR_RETURN(const bool has_vmm, HasVmm(driver, device));
  return DeviceInfo{.uuid = std::move(uuid),
                    .name = Printable(name.data()),
                    .backend = Backend::kCuda,
                    .total = Bytes(total),
                    .default_budget = RoundDown(Bytes(total) - kDaemonHeadroom, kSegmentUnit),
                    .context = kClientContext,
                    .sampled = true,
                    .has_vmm = has_vmm};
}

}  // namespace

absl::StatusOr<Devices> FindCudaDevices() {
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", /*replace=*/1);
  // The daemon queues no work, and a context's usual queues take 46 MiB of host memory.
  for (const char* queues : {"CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"}) {
    setenv(queues, "1", /*replace=*/1);
  }
  MB_ASSIGN_OR_RETURN(const Driver* driver, Driver::Load());
  int count = 0;
  MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "cuDeviceGetCount"));
  if (count == 0) return absl::FailedPreconditionError("the NVIDIA driver found no GPU");

  Devices devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "cuDeviceGet"));
    absl::StatusOr<DeviceInfo> info = Inspect(*driver, device);
    if (!info.ok()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the NVIDIA driver cannot describe GPU %d (%s); leave it out with CUDA_VISIBLE_DEVICES",
          ordinal, info.status().message()));
    }
    devices.push_back(std::make_unique<CudaDevice>(*std::move(info), *driver, device));
  }
  return devices;
}

}  // namespace mb::device
