// The hooks for NVML, by which nvidia-smi and many programs learn the size of a GPU. In a job with
// a cap they show the same figures as cuMemGetInfo.

#include <algorithm>

#include "client/preload/shim/agent_loader.h"
#include "client/preload/shim/driver_symbols.h"

namespace mb::preload {

// nvmlMemory_t and nvmlMemory_v2_t.
struct NvmlMemory {
  unsigned long long total;
  unsigned long long free;
  unsigned long long used;
};

struct NvmlMemoryV2 {
  unsigned version;
  unsigned long long total;
  unsigned long long reserved;
  unsigned long long free;
  unsigned long long used;
};

namespace {

constexpr auto kNvmlFunctionNotFound = static_cast<CUresult>(13);
constexpr unsigned kUuidBufferSize = 96;

bool FindCapOf(void* device, CapFigures& figures) {
  const auto get_uuid =
      reinterpret_cast<int (*)(void*, char*, unsigned)>(FindInDriver("nvmlDeviceGetUUID"));
  char uuid[kUuidBufferSize];
  return !InDaemon() && get_uuid != nullptr && get_uuid(device, uuid, sizeof uuid) == 0 &&
         AskAgentForCap(uuid, &figures);
}

template <typename Memory>
CUresult GetMemoryInfo(HookId hook, void* device, Memory* memory) {
  const auto real = reinterpret_cast<CUresult (*)(void*, Memory*)>(DriverFunction(hook));
  if (real == nullptr) return kNvmlFunctionNotFound;
  const CUresult result = real(device, memory);
  CapFigures figures{};
  if (result != CUDA_SUCCESS || !FindCapOf(device, figures)) return result;
  memory->total = std::min(memory->total, figures.cap);
  memory->used = std::min(memory->total, figures.used);  // A cap may have been lowered.
  memory->free = memory->total - memory->used;
  if constexpr (requires { memory->reserved; }) memory->reserved = 0;
  return result;
}

}  // namespace

CUresult Hook_nvmlDeviceGetMemoryInfo(void* device, NvmlMemory* memory) {
  return GetMemoryInfo(k_nvmlDeviceGetMemoryInfo, device, memory);
}

CUresult Hook_nvmlDeviceGetMemoryInfo_v2(void* device, NvmlMemoryV2* memory) {
  return GetMemoryInfo(k_nvmlDeviceGetMemoryInfo_v2, device, memory);
}

}  // namespace mb::preload
