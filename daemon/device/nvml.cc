#include "daemon/device/nvml.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>

namespace mb::device {
namespace {

// The little of nvml.h that the daemon uses; not every toolkit ships that header.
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
  ListProcesses compute_processes = nullptr;  // Either list may be missing.
  ListProcesses graphics_processes = nullptr;
};

std::optional<Nvml> Open() {
  void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return std::nullopt;
  const auto find = [library]<typename Function>(Function& member, const char* symbol) {
    member = reinterpret_cast<Function>(dlsym(library, symbol));
    return member != nullptr;
  };
  Nvml nvml;
  find(nvml.compute_processes, "nvmlDeviceGetComputeRunningProcesses_v3");
  find(nvml.graphics_processes, "nvmlDeviceGetGraphicsRunningProcesses_v3");
  const bool usable = find(nvml.init, "nvmlInit_v2") &&
                      find(nvml.find_device, "nvmlDeviceGetHandleByUUID") &&
                      find(nvml.memory_info, "nvmlDeviceGetMemoryInfo") && nvml.init() == kSuccess;
  return usable ? std::optional(nvml) : std::nullopt;
}

const std::optional<Nvml>& Library() {
  static const std::optional<Nvml> library = Open();
  return library;
}

std::vector<ProcessInfo> List(ListProcesses list, void* device) {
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

}  // namespace

std::optional<NvmlDevice> NvmlDevice::Find(const std::string& uuid) {
  void* handle = nullptr;
  if (!Library() || Library()->find_device(uuid.c_str(), &handle) != kSuccess) return std::nullopt;
  return NvmlDevice(handle);
}

absl::StatusOr<MemoryReading> NvmlDevice::Read() const {
  const Nvml& nvml = *Library();
  MemoryInfo memory{};
  const int result = nvml.memory_info(handle_, &memory);
  if (result == kGpuIsLost) return absl::UnavailableError("NVML cannot reach the GPU");
  if (result == kResetRequired) return absl::UnavailableError("NVML says that it needs a reset");
  if (result != kSuccess) {
    return absl::InternalError("nvmlDeviceGetMemoryInfo failed with " + std::to_string(result));
  }

  // A process that both computes and draws is in both lists, with its whole figure in each.
  std::map<uint32_t, Bytes> by_pid;
  for (const ListProcesses list : {nvml.compute_processes, nvml.graphics_processes}) {
    for (const ProcessInfo& process : List(list, handle_)) {
      if (process.used == kValueNotAvailable) continue;
      by_pid[process.pid] = std::max(by_pid[process.pid], Bytes(process.used));
    }
  }
  MemoryReading reading{.free = Bytes(memory.free)};
  for (const auto& [pid, bytes] : by_pid) reading.processes.push_back({pid, bytes});
  return reading;
}

}  // namespace mb::device
