#include "daemon/device/cuda_device.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <optional>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/cuda/context_size.h"
#include "common/cuda/driver.h"
#include "common/cuda/exportable.h"
#include "common/cuda/hardware.h"
#include "common/cuda/nvml.h"
#include "common/os/host_memory.h"
#include "daemon/device/daemon_context.h"

namespace mb::device {
namespace {

// The daemon's own context takes 523 MiB on an H100.
constexpr Bytes kDaemonHeadroom = MiB(768);
// The driver refuses the last few MiB that it reports as free, and its own use varies between
// samples. A grant that counted on them would wait, even within a guarantee.
constexpr Bytes kDriverMargin = MiB(32);

// On an integrated GPU, the memory that grants leave available to the rest of the machine.
Bytes HostReserve(Bytes total) { return std::max(Bytes(total.count() / 16), MiB(512)); }

// On an integrated GPU it leaves out the reserve, and as much again for the system to run in.
Bytes DefaultBudget(Bytes total, bool integrated) {
  return RoundDown(total - (integrated ? HostReserve(total) * 2 : kDaemonHeadroom), kSegmentUnit);
}

class CudaDevice final : public Device {
 public:
  CudaDevice(DeviceInfo info, const Driver& driver, CUdevice device, std::optional<int> numa_node)
      : Device(std::move(info)),
        driver_(driver),
        device_(device),
        numa_node_(numa_node),
        properties_(ExportableOn(driver, device)),
        context_(driver, device) {}

  absl::Status Start(Backing default_backing) override {
    nvml_ = NvmlDevice::Find(info().uuid);
    MB_RETURN_IF_ERROR(RefreshComputeMode());
    keeps_context_ = default_backing == Backing::kIpc;
    if (!keeps_context_ || !MayHaveContext()) return absl::OkStatus();
    MB_RETURN_IF_ERROR(context_.BeginUse());
    context_.EndUse();
    return absl::OkStatus();
  }

  absl::StatusOr<Memory> Allocate(Bytes size, Backing backing) override {
    return backing == Backing::kVmm ? AllocateVmm(size) : AllocateIpc(size);
  }

  absl::Status CreateIpcHandle(Memory& memory) override {
    if (memory.backing == Backing::kVmm) return absl::OkStatus();
    CUipcMemHandle handle{};
    MB_RETURN_IF_ERROR(
        CallInContext("cuIpcGetMemHandle", driver_.IpcGetMemHandle, &handle, memory.handle));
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
    absl::Status result = CallInContext("cuMemFree", driver_.MemFree, memory.handle);
    if (!result.ok()) keeps_context_ = true;
    context_.EndUse();
    last_ipc_call_was_release_ = true;
    return result;
  }

  absl::StatusOr<MemoryReading> Read() override {
    MB_RETURN_IF_ERROR(RefreshComputeMode());
    if (!MayHaveContext() || (last_ipc_call_was_release_ && !keeps_context_)) {
      MB_RETURN_IF_ERROR(context_.DestroyIfUnused());
    }
    // Otherwise the reading would have a part of the context, and say that there is none.
    context_.AwaitCreation();
    MB_ASSIGN_OR_RETURN(MemoryReading reading, info().integrated ? ReadHost() : ReadGpu());
    // The driver counts page cache in the GPU's memory as used, though Linux can drop it.
    if (numa_node_ && reading.free && !info().integrated) {
      *reading.free += PageCacheOnNode(*numa_node_).value_or(Bytes());
    }
    return reading;
  }

  ContextRule context_rule() const override {
    if (MayHaveContext()) return ContextRule::kAllowed;
    return context_.get() == nullptr ? ContextRule::kForbidden : ContextRule::kForbiddenButHeld;
  }

 private:
  absl::Status RefreshComputeMode() {
    MB_ASSIGN_OR_RETURN(mode_, ReadComputeMode(driver_, device_, nvml_));
    return absl::OkStatus();
  }

  bool MayHaveContext() const { return mode_ == CU_COMPUTEMODE_DEFAULT; }

  // The caller must have a use of the context.
  template <typename Function, typename... Arguments>
  absl::Status CallInContext(const char* name, Function function, Arguments... arguments) {
    const ScopedContext current(driver_, context_.get());
    MB_RETURN_IF_ERROR(current.status());
    return driver_.Check(function(arguments...), name);
  }

  MemoryReading WithProcesses(Bytes free) const {
    MemoryReading reading{.free = free, .has_context = context_.get() != nullptr};
    if (!nvml_) return reading;
    for (const auto& [pid, bytes] : nvml_->MemoryByProcess()) {
      reading.processes.push_back({pid, bytes});
    }
    return reading;
  }

  // For an integrated GPU NVML has no figure, and CUDA's counts the page cache as used.
  absl::StatusOr<MemoryReading> ReadHost() const {
    MB_ASSIGN_OR_RETURN(const Bytes available, AvailableHostMemory());
    return WithProcesses(available - HostReserve(info().total));
  }

  absl::StatusOr<MemoryReading> ReadGpu() {
    if (nvml_) {
      const absl::StatusOr<Bytes> free = nvml_->FreeMemory();
      if (free.ok()) return WithProcesses(*free);
      if (absl::IsUnavailable(free.status())) return free.status();
    }
    // Without NVML, only a context can tell how much memory is free.
    if (!MayHaveContext()) return MemoryReading();
    keeps_context_ = true;
    MB_RETURN_IF_ERROR(context_.BeginUse());
    size_t free = 0;
    size_t total = 0;
    const absl::Status result = CallInContext("cuMemGetInfo", driver_.MemGetInfo, &free, &total);
    context_.EndUse();
    MB_RETURN_IF_ERROR(result);
    return MemoryReading{.free = Bytes(free)};
  }

  absl::StatusOr<Memory> AllocateIpc(Bytes size) {
    // The latest reading may be a second old, which is too old to make a context on.
    if (context_.get() == nullptr) MB_RETURN_IF_ERROR(RefreshComputeMode());
    if (!MayHaveContext()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the GPU is in %s mode, where the daemon makes no CUDA context, and the ipc backing "
          "needs "
          "one; %sset the default mode with `nvidia-smi -c DEFAULT`",
          ComputeModeName(mode_),
          info().has_vmm ? "ask for vmm, as the library does once it connects anew, or " : ""));
    }
    last_ipc_call_was_release_ = false;
    MB_RETURN_IF_ERROR(context_.BeginUse());
    CUdeviceptr address = 0;
    const absl::Status result =
        CallInContext("cuMemAlloc", driver_.MemAlloc, &address, size.count());
    if (result.ok()) return Memory{.handle = address, .backing = Backing::kIpc};
    context_.EndUse();
    return result;
  }

  absl::StatusOr<Memory> AllocateVmm(Bytes size) {
    CUmemGenericAllocationHandle handle = 0;
    MB_RETURN_IF_ERROR(
        driver_.Check(driver_.MemCreate(&handle, size.count(), &properties_, 0), "cuMemCreate"));
    return Memory{.handle = handle};
  }

  const Driver& driver_;
  CUdevice device_;
  const std::optional<int> numa_node_;
  const CUmemAllocationProp properties_;
  DaemonContext context_;
  // The context stays even without segments: ipc is the default backing, or readings need the
  // context, or it has quarantined memory.
  std::atomic<bool> keeps_context_ = false;
  // Only then may an unused context end. After an allocation that failed it stays, so that the core
  // sees its size and reclaims enough for the next try.
  std::atomic<bool> last_ipc_call_was_release_ = false;
  std::atomic<CUcomputemode> mode_ = CU_COMPUTEMODE_DEFAULT;
  std::optional<NvmlDevice> nvml_;
};

// Whether the device makes memory in units of a segment, and shares it by descriptors.
absl::StatusOr<bool> HasVmm(const Driver& driver, CUdevice device) {
  MB_ASSIGN_OR_RETURN(
      const int exports,
      AttributeOrZero(driver, device,
                      CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
  if (exports == 0) return false;
  const CUmemAllocationProp properties = ExportableOn(driver, device);
  size_t unit = 0;
  const CUresult result =
      driver.MemGetAllocationGranularity(&unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE) return false;
  MB_RETURN_IF_ERROR(driver.Check(result, "cuMemGetAllocationGranularity"));
  return unit != 0 && kSegmentUnit.count() % unit == 0;
}

absl::StatusOr<std::unique_ptr<Device>> Inspect(const Driver& driver, CUdevice device) {
  MB_ASSIGN_OR_RETURN(const GpuIdentity gpu, IdentifyGpu(driver, device));
  size_t total = 0;
  MB_RETURN_IF_ERROR(driver.Check(driver.DeviceTotalMem(&total, device), "cuDeviceTotalMem"));
  MB_ASSIGN_OR_RETURN(const bool has_vmm, HasVmm(driver, device));
  DeviceInfo info{.uuid = gpu.uuid,
                  .name = gpu.name,
                  .backend = Backend::kCuda,
                  .total = Bytes(total),
                  .default_budget = DefaultBudget(Bytes(total), gpu.integrated),
                  .context = kContextSize,
                  .driver_margin = kDriverMargin,
                  .sampled = true,
                  .has_vmm = has_vmm,
                  .integrated = gpu.integrated};
  return std::make_unique<CudaDevice>(std::move(info), driver, device, gpu.numa_node);
}

absl::StatusOr<const Driver*> LoadDriver() {
  absl::StatusOr<const Driver*> driver = Driver::Load();
  const std::string barred = driver.ok() ? "" : DescribeBarredDeviceFile();
  if (barred.empty()) return driver;
  return absl::FailedPreconditionError(
      absl::StrFormat("%s: %s", driver.status().message(), barred));
}

}  // namespace

absl::StatusOr<Devices> FindCudaDevices() {
  setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID", /*replace=*/1);
  // The daemon queues no work, and a context's usual queues take 46 MiB of host memory.
  for (const char* queues : {"CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"}) {
    setenv(queues, "1", /*replace=*/1);
  }
  // An MPS server belongs to one user until its last client ends, so the daemon must not be a
  // client. The driver goes on without MPS when it finds no control daemon in this folder.
  setenv("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent", /*replace=*/1);
  // With many MIG instances, cuInit opens more files than the usual soft limit of 1,024.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  MB_ASSIGN_OR_RETURN(const Driver* driver, LoadDriver());
  int count = 0;
  MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGetCount(&count), "cuDeviceGetCount"));
  if (count == 0) return absl::FailedPreconditionError("the NVIDIA driver found no GPU");

  Devices devices;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    MB_RETURN_IF_ERROR(driver->Check(driver->DeviceGet(&device, ordinal), "cuDeviceGet"));
    absl::StatusOr<std::unique_ptr<Device>> found = Inspect(*driver, device);
    if (!found.ok()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "the NVIDIA driver cannot describe GPU %d (%s); leave it out with CUDA_VISIBLE_DEVICES",
          ordinal, found.status().message()));
    }
    devices.push_back(*std::move(found));
  }
  return devices;
}

}  // namespace mb::device
