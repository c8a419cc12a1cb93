// The stand-in libnvidia-ml.so.1. Like NVML, it ignores CUDA_VISIBLE_DEVICES.

#include <atomic>
#include <cstdio>

#include "tests/fake_cuda/entry.h"

namespace mb::fake_cuda {
namespace {

// The values and layouts of nvml.h.
enum Result {
  kSuccess = 0,
  kUninitialized = 1,
  kInvalidArgument = 2,
  kNotSupported = 3,
  kNotFound = 6,
  kInsufficientSize = 7,
  kDriverNotLoaded = 9,
  kGpuIsLost = 15,
};

struct Memory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct MemoryV2 {
  unsigned version;
  unsigned long long total;
  unsigned long long reserved;
  unsigned long long free;
  unsigned long long used;
};

struct ProcessInfo {
  unsigned pid;
  unsigned long long used;
  unsigned gpu_instance;
  unsigned compute_instance;
};

std::atomic<int> initialisations = 0;

// Counts the call and applies injected faults, then runs `body` on the machine.
template <typename Body>
int Call(const char* name, Body body) {
  Machine* machine = JoinedMachine("nvml");
  if (machine == nullptr) return kDriverNotLoaded;
  const int injected = machine->OnCall(machine->FunctionId(name));
  return injected != kSuccess ? injected : body(*machine);
}

// A device's handle is its index plus one.
template <typename Body>
int DeviceCall(const char* name, uintptr_t handle, Body body) {
  return Call(name, [&](Machine& machine) {
    if (initialisations == 0) return kUninitialized;
    if (handle - 1 >= static_cast<uintptr_t>(machine.devices())) return kInvalidArgument;
    const auto device = static_cast<int>(handle - 1);
    return machine.Reach(device) ? body(machine, device) : kGpuIsLost;
  });
}

template <typename Layout>
int GetMemory(const char* name, uintptr_t handle, Layout* memory) {
  return DeviceCall(name, handle, [&](Machine& machine, int device) {
    if (machine.HardwareOf(device).integrated) return kNotSupported;
    memory->total = machine.Total(device).count();
    memory->used = memory->total - machine.ReportedFree(device).count();
    memory->free = memory->total - memory->used;
    return kSuccess;
  });
}

// The handle of the GPU that the MIG instances belong to.
constexpr uintptr_t kMigParent = 1000;

// The handles of the machine's MIG instances, or of its other devices.
std::vector<uintptr_t> Handles(const Machine& machine, bool mig) {
  std::vector<uintptr_t> handles;
  for (int device = 0; device < machine.devices(); ++device) {
    if (machine.HardwareOf(device).mig == mig) handles.push_back(device + 1);
  }
  return handles;
}

std::vector<uintptr_t> WholeGpus(const Machine& machine) {
  std::vector<uintptr_t> handles = Handles(machine, /*mig=*/false);
  if (!Handles(machine, /*mig=*/true).empty()) handles.push_back(kMigParent);
  return handles;
}

Result Pick(const std::vector<uintptr_t>& handles, unsigned index, uintptr_t* handle) {
  if (index >= handles.size()) return kNotFound;
  *handle = handles[index];
  return kSuccess;
}

// Lists either the MPS clients or the other processes, among which pid 1 plays the MPS server.
int ListProcesses(const char* name, uintptr_t handle, bool mps, unsigned* count,
                  ProcessInfo* processes) {
  return DeviceCall(name, handle, [&](Machine& machine, int device) {
    std::map<pid_t, Bytes> used = machine.UsedByProcess(device);
    const size_t others = std::erase_if(
        used, [&](const auto& use) { return machine.IsMpsClient(use.first, device) != mps; });
    if (!mps && others > 0) used[1] += MiB(32);
    const unsigned room = std::exchange(*count, used.size());
    if (room < used.size()) return kInsufficientSize;
    for (const auto& [pid, size] : used) {
      *processes++ = {static_cast<unsigned>(pid), size.count(), ~0U, ~0U};
    }
    return kSuccess;
  });
}

}  // namespace

FAKE_EXPORT int nvmlInit_v2() {
  return Call(__func__, [](Machine&) {
    ++initialisations;
    return kSuccess;
  });
}

FAKE_EXPORT int nvmlShutdown() {
  return Call(__func__, [](Machine&) {
    if (initialisations == 0) return kUninitialized;
    --initialisations;
    return kSuccess;
  });
}

FAKE_EXPORT const char* nvmlErrorString(int result) {
  return result == kSuccess ? "Success" : "Error of the stand-in NVML";
}

FAKE_EXPORT int nvmlDeviceGetHandleByUUID(const char* uuid, uintptr_t* handle) {
  return Call(__func__, [&](Machine& machine) {
    if (initialisations == 0) return kUninitialized;
    for (int device = 0; device < machine.devices(); ++device) {
      if (machine.UuidOf(device) != uuid) continue;
      *handle = device + 1;
      return kSuccess;
    }
    return kNotFound;
  });
}

FAKE_EXPORT int nvmlDeviceGetMemoryInfo(uintptr_t handle, Memory* memory) {
  return GetMemory(__func__, handle, memory);
}

FAKE_EXPORT int nvmlDeviceGetMemoryInfo_v2(uintptr_t handle, MemoryV2* memory) {
  memory->reserved = 0;
  return GetMemory(__func__, handle, memory);
}

FAKE_EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned* count,
                                                        ProcessInfo* processes) {
  return ListProcesses(__func__, handle, /*mps=*/false, count, processes);
}

FAKE_EXPORT int nvmlDeviceGetMPSComputeRunningProcesses_v3(uintptr_t handle, unsigned* count,
                                                           ProcessInfo* processes) {
  return ListProcesses(__func__, handle, /*mps=*/true, count, processes);
}

FAKE_EXPORT int nvmlDeviceGetGraphicsRunningProcesses_v3(uintptr_t handle, unsigned* count,
                                                         ProcessInfo* /*processes*/) {
  return DeviceCall(__func__, handle, [&](Machine&, int) {
    *count = 0;
    return kSuccess;
  });
}

FAKE_EXPORT int nvmlDeviceGetComputeMode(uintptr_t handle, ComputeMode* mode) {
  return Call(__func__, [&](Machine& machine) {
    const Hardware hardware = machine.HardwareOf(static_cast<int>(handle - 1));
    *mode = hardware.mode;
    return hardware.mig ? kInvalidArgument : kSuccess;
  });
}

FAKE_EXPORT int nvmlDeviceGetCount_v2(unsigned* count) {
  return Call(__func__, [&](Machine& machine) {
    *count = WholeGpus(machine).size();
    return kSuccess;
  });
}

FAKE_EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* handle) {
  return Call(__func__, [&](Machine& machine) { return Pick(WholeGpus(machine), index, handle); });
}

FAKE_EXPORT int nvmlDeviceGetUUID(uintptr_t handle, char* uuid, unsigned size) {
  return DeviceCall(__func__, handle, [&](Machine& machine, int device) {
    std::snprintf(uuid, size, "%s", machine.UuidOf(device).c_str());
    return kSuccess;
  });
}

FAKE_EXPORT int nvmlDeviceGetMigMode(uintptr_t handle, unsigned* current, unsigned* pending) {
  return Call(__func__, [&](Machine&) {
    *current = *pending = handle == kMigParent ? 1 : 0;
    return kSuccess;
  });
}

FAKE_EXPORT int nvmlDeviceGetMaxMigDeviceCount(uintptr_t handle, unsigned* count) {
  return Call(__func__, [&](Machine&) {
    *count = handle == kMigParent ? 7 : 0;
    return kSuccess;
  });
}

FAKE_EXPORT int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t handle, unsigned index,
                                                    uintptr_t* instance) {
  return Call(__func__, [&](Machine& machine) {
    return handle == kMigParent ? Pick(Handles(machine, /*mig=*/true), index, instance) : kNotFound;
  });
}

}  // namespace mb::fake_cuda
