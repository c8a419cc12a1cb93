#include "common/cuda/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>

namespace mb {
namespace {

// The little of nvml.h that membroker uses; not every toolkit ships that header.
constexpr int kSuccess = 0;
constexpr int kInsufficientSize = 7;
constexpr int kGpuIsLost = 15;
constexpr int kResetRequired = 16;
constexpr uint64_t kValueNotAvailable = ~uint64_t{0};

struct MemoryInfo {  // nvmlMemory_t
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct ProcessInfo {  // nvmlProcessInfo_t, as the _v3 calls fill it.
  unsigned pid;
  uint64_t used;
  unsigned gpu_instance;
  unsigned compute_instance;
};

using ListProcesses = int (*)(void* device, unsigned* count, ProcessInfo* processes);

struct Nvml {
  int (*init)() = nullptr;
  int (*find_device)(const char* uuid, void** device) = nullptr;
  int (*memory_info)(void* device, MemoryInfo* info) = nullptr;
  // The rest may be missing, as on Jetson.
  ListProcesses compute_processes = nullptr;
  ListProcesses graphics_processes = nullptr;
  ListProcesses mps_processes = nullptr;
  int (*compute_mode)(void* device, int* mode) = nullptr;
  int (*device_count)(unsigned* count) = nullptr;
  int (*device_at)(unsigned index, void** device) = nullptr;
  int (*uuid)(void* device, char* uuid, unsigned size) = nullptr;
  int (*most_instances)(void* device, unsigned* count) = nullptr;
  int (*instance_at)(void* device, unsigned index, void** instance) = nullptr;
  int (*mig_mode)(void* device, unsigned* current, unsigned* pending) = nullptr;
};

std::optional<Nvml> OpenNvml() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  const auto find = [library]<typename Function>(Function& member, const char* symbol) {
    member = reinterpret_cast<Function>(dlsym(library, symbol));
    return member != nullptr;
  };
  Nvml nvml;
  find(nvml.compute_processes, "nvmlDeviceGetComputeRunningProcesses_v3");
  find(nvml.graphics_processes, "nvmlDeviceGetGraphicsRunningProcesses_v3");
  find(nvml.mps_processes, "nvmlDeviceGetMPSComputeRunningProcesses_v3");
  find(nvml.compute_mode, "nvmlDeviceGetComputeMode");
  find(nvml.device_count, "nvmlDeviceGetCount_v2");
  find(nvml.device_at, "nvmlDeviceGetHandleByIndex_v2");
  find(nvml.uuid, "nvmlDeviceGetUUID");
  find(nvml.most_instances, "nvmlDeviceGetMaxMigDeviceCount");
  find(nvml.instance_at, "nvmlDeviceGetMigDeviceHandleByIndex");
  find(nvml.mig_mode, "nvmlDeviceGetMigMode");
  const bool usable = find(nvml.init, "nvmlInit_v2") &&
                      find(nvml.find_device, "nvmlDeviceGetHandleByUUID") &&
                      find(nvml.memory_info, "nvmlDeviceGetMemoryInfo") && nvml.init() == kSuccess;
  return usable ? std::optional(nvml) : std::nullopt;
}

const std::optional<Nvml>& Library() {
  static const std::optional<Nvml> library = OpenNvml();
  return library;
}

std::vector<ProcessInfo> ListAll(ListProcesses list, void* device) {
  constexpr int kTries = 3;  // Processes may start between one try and the next.
  constexpr unsigned kSlack = 64;
  unsigned count = 0;
  for (int i = 0; list != nullptr && i < kTries; ++i) {
    count += kSlack;
    std::vector<ProcessInfo> processes(count);
    const int result = list(device, &count, processes.data());
    if (result == kInsufficientSize) continue;
    processes.resize(result == kSuccess ? count : 0);
    return processes;
  }
  return {};
}

// Whether `function` exists and succeeds.
template <typename Function, typename... Arguments>
bool Succeeds(Function function, Arguments... arguments) {
  return function != nullptr && function(arguments...) == kSuccess;
}

// The GPU itself, or its instances if it is in MIG mode.
std::vector<void*> UsableParts(const Nvml& nvml, void* gpu) {
  unsigned enabled = 0;
  unsigned pending = 0;
  if (!Succeeds(nvml.mig_mode, gpu, &enabled, &pending) || enabled == 0) return {gpu};
  std::vector<void*> instances;
  unsigned most = 0;
  if (!Succeeds(nvml.most_instances, gpu, &most)) return instances;
  for (unsigned index = 0; index < most; ++index) {
    void* instance = nullptr;
    if (Succeeds(nvml.instance_at, gpu, index, &instance)) instances.push_back(instance);
  }
  return instances;
}

}  // namespace

std::optional<NvmlDevice> NvmlDevice::Find(const std::string& uuid) {
  void* handle = nullptr;
  if (!Library() || Library()->find_device(uuid.c_str(), &handle) != kSuccess) return std::nullopt;
  return NvmlDevice(handle);
}

std::vector<std::string> NvmlDevice::ListUuids() {
  std::vector<std::string> uuids;
  unsigned count = 0;
  if (!Library() || !Succeeds(Library()->device_count, &count)) return uuids;
  const Nvml& nvml = *Library();
  for (unsigned index = 0; index < count; ++index) {
    void* gpu = nullptr;
    if (!Succeeds(nvml.device_at, index, &gpu)) continue;
    for (void* part : UsableParts(nvml, gpu)) {
      constexpr unsigned kSize = 96;  // NVML_DEVICE_UUID_V2_BUFFER_SIZE
      std::array<char, kSize> uuid{};
      if (Succeeds(nvml.uuid, part, uuid.data(), kSize)) uuids.emplace_back(uuid.data());
    }
  }
  return uuids;
}

absl::StatusOr<Bytes> NvmlDevice::FreeMemory() const {
  MemoryInfo memory{};
  const int result = Library()->memory_info(handle_, &memory);
  if (result == kGpuIsLost) return absl::UnavailableError("NVML cannot reach the GPU");
  if (result == kResetRequired) return absl::UnavailableError("NVML says that it needs a reset");
  if (result != kSuccess) {
    return absl::InternalError("nvmlDeviceGetMemoryInfo failed with " + std::to_string(result));
  }
  return Bytes(memory.free);
}

std::map<uint32_t, Bytes> NvmlDevice::MemoryByProcess() const {
  const Nvml& nvml = *Library();
  // A process can be in several lists, with its whole figure in each.
  std::map<uint32_t, Bytes> by_pid;
  for (const ListProcesses list :
       {nvml.compute_processes, nvml.graphics_processes, nvml.mps_processes}) {
    for (const ProcessInfo& process : ListAll(list, handle_)) {
      if (process.used == kValueNotAvailable) continue;
      by_pid[process.pid] = std::max(by_pid[process.pid], Bytes(process.used));
    }
  }
  return by_pid;
}

bool NvmlDevice::HasMpsClients() const {
  return !ListAll(Library()->mps_processes, handle_).empty();
}

std::optional<CUcomputemode> NvmlDevice::ComputeMode() const {
  int mode = 0;  // nvmlComputeMode_t has the numbers of CUcomputemode.
  if (!Succeeds(Library()->compute_mode, handle_, &mode)) return std::nullopt;
  return static_cast<CUcomputemode>(mode);
}

}  // namespace mb
