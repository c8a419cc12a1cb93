// A CUDA program that knows nothing of membroker. It obeys one command a line, and answers each
// with a line: the driver's result as a number, unless the command says otherwise.
// Its argument says how it reaches the driver: link, dlsym, lookup or lookup_v2.

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <iostream>
#include <latch>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "tests/fake_cuda/lookup.h"

// The little of nvml.h that it needs. The memory is three numbers, or five in the second version.
extern "C" int nvmlInit_v2();
extern "C" int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device);
extern "C" int nvmlDeviceGetMemoryInfo(void* device, uint64_t* memory);
extern "C" int nvmlDeviceGetMemoryInfo_v2(void* device, uint64_t* memory);

namespace {

constexpr size_t kMiB = size_t{1} << 20;
std::string route;

// The function with this exported name. As in the CUDA runtime, lookups start from dlsym.
void* Reach(const std::string& symbol, void* linked) {
  if (route == "link") return linked;
  void* driver =
      dlopen(symbol.starts_with("nvml") ? "libnvidia-ml.so.1" : "libcuda.so.1", RTLD_NOW);
  if (route == "dlsym") return dlsym(driver, symbol.c_str());
  const std::string name = symbol.substr(0, symbol.find('_'));
  const cuuint64_t flags = symbol.ends_with("_ptsz") ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM
                                                     : CU_GET_PROC_ADDRESS_DEFAULT;
  void* found = nullptr;
  if (route == "lookup") {
    found = dlsym(driver, "cuGetProcAddress");
    reinterpret_cast<decltype(&cuGetProcAddress)>(found)(name.c_str(), &found, 11080, flags);
    return found;
  }
  found = dlsym(driver, "cuGetProcAddress_v2");
  for (const char* wanted : {"cuGetProcAddress", name.c_str()}) {
    reinterpret_cast<decltype(&cuGetProcAddress_v2)>(found)(wanted, &found, 12000, flags, nullptr);
  }
  return found;
}

#define REACH(call) reinterpret_cast<decltype(&(call))>(Reach(#call, reinterpret_cast<void*>(call)))

// How to free each allocation, the latest last.
std::vector<std::function<CUresult()>> frees;
CUmemGenericAllocationHandle handle = 0;
CUdeviceptr mapped = 0;
CUstream capturing = nullptr;

CUresult Keep(CUresult result, const std::function<CUresult()>& free) {
  if (result == CUDA_SUCCESS) frees.emplace_back(free);
  return result;
}

CUresult Free(size_t count) {
  if (count > frees.size()) return CUDA_ERROR_NOT_FOUND;
  CUresult result = CUDA_SUCCESS;
  for (; count > 0; --count, frees.pop_back()) result = std::max(result, frees.back()());
  return result;
}

CUresult Use(CUdevice device) {
  CUcontext context = nullptr;
  if (const CUresult result = REACH(cuInit)(0); result != CUDA_SUCCESS) return result;
  const CUresult result = REACH(cuDevicePrimaryCtxRetain)(&context, device);
  return result == CUDA_SUCCESS ? cuCtxSetCurrent(context) : result;
}

CUresult Create(size_t size, int type, int id) {
  CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {.id = id}};
  std::memcpy(&properties.location.type, &type, sizeof type);
  const CUresult result = REACH(cuMemCreate)(&handle, size, &properties, 0);
  return Keep(result, [created = handle] { return REACH(cuMemRelease)(created); });
}

CUresult AllocateArray(const std::string& kind, size_t size) {
  const CUDA_ARRAY_DESCRIPTOR flat{size / kMiB * 16, 4096, CU_AD_FORMAT_FLOAT, 4};
  const CUDA_ARRAY3D_DESCRIPTOR solid{size / kMiB, 1024, 512, CU_AD_FORMAT_HALF, 1, 0};
  if (kind == "mipmap") {
    CUmipmappedArray levels = nullptr;
    const CUresult result = REACH(cuMipmappedArrayCreate)(&levels, &solid, 1);
    return Keep(result, [=] { return REACH(cuMipmappedArrayDestroy)(levels); });
  }
  CUarray array = nullptr;
  const CUresult result = kind == "array" ? REACH(cuArrayCreate_v2)(&array, &flat)
                                          : REACH(cuArray3DCreate_v2)(&array, &solid);
  return Keep(result, [=] { return REACH(cuArrayDestroy)(array); });
}

// An explicit pool, which keeps whatever is freed.
CUmemoryPool Pool() {
  static CUmemoryPool pool = nullptr;
  if (pool != nullptr) return pool;
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  cuuint64_t threshold = UINT64_MAX;
  REACH(cuMemPoolCreate)(&pool, &properties);
  cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold);
  return pool;
}

CUresult AllocateOrdered(const std::string& kind, size_t size) {
  const bool per_thread = kind.ends_with("_ptsz");
  const auto plain = per_thread ? REACH(cuMemAllocAsync_ptsz) : REACH(cuMemAllocAsync);
  const auto pooled =
      per_thread ? REACH(cuMemAllocFromPoolAsync_ptsz) : REACH(cuMemAllocFromPoolAsync);
  const auto free = per_thread ? REACH(cuMemFreeAsync_ptsz) : REACH(cuMemFreeAsync);
  CUdeviceptr address = 0;
  const CUresult result = kind.starts_with("pool") ? pooled(&address, size, Pool(), nullptr)
                                                   : plain(&address, size, nullptr);
  return Keep(result, [=] { return std::max({free(address, nullptr), cuCtxSynchronize()}); });
}

// A graph takes its memory at its upload or its launch.
CUresult AllocateInGraph(const std::string& kind, size_t size) {
  const bool per_thread = kind.ends_with("_ptsz");
  const auto upload = per_thread ? REACH(cuGraphUpload_ptsz) : REACH(cuGraphUpload);
  const auto launch = per_thread ? REACH(cuGraphLaunch_ptsz) : REACH(cuGraphLaunch);
  const auto start = kind.starts_with("graph_upload") ? upload : launch;
  CUgraph graph = nullptr;
  CUgraphNode node = nullptr;
  CUgraphExec executable = nullptr;
  CUDA_MEM_ALLOC_NODE_PARAMS parameters{.poolProps = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}},
                                        .bytesize = size};
  CUresult result = cuGraphCreate(&graph, 0);
  if (result == CUDA_SUCCESS)
    result = REACH(cuGraphAddMemAllocNode)(&node, graph, nullptr, 0, &parameters);
  if (result == CUDA_SUCCESS) result = cuGraphInstantiateWithFlags(&executable, graph, 0);
  if (result == CUDA_SUCCESS) result = start(executable, nullptr);
  return Keep(result, [=] {
    return std::max({cuCtxSynchronize(), cuGraphExecDestroy(executable), cuGraphDestroy(graph),
                     cuDeviceGraphMemTrim(0)});
  });
}

CUresult Allocate(const std::string& kind, size_t size) {
  if (kind == "create") return Create(size, CU_MEM_LOCATION_TYPE_DEVICE, 0);
  if (kind.starts_with("graph")) return AllocateInGraph(kind, size);
  if (kind.starts_with("array") || kind == "mipmap") return AllocateArray(kind, size);
  if (kind.starts_with("async") || kind.starts_with("pool")) return AllocateOrdered(kind, size);
  CUdeviceptr address = 0;
  size_t pitch = 0;
  CUresult result = CUDA_ERROR_NOT_FOUND;
  if (kind == "plain") result = REACH(cuMemAlloc_v2)(&address, size);
  if (kind == "pitched") result = REACH(cuMemAllocPitch_v2)(&address, &pitch, 600, size / 1024, 4);
  if (kind == "managed") result = REACH(cuMemAllocManaged)(&address, size, CU_MEM_ATTACH_GLOBAL);
  return Keep(result, [=] { return REACH(cuMemFree_v2)(address); });
}

// The worst result of `work` on each of several new threads, which start together.
CUresult OnThreads(size_t count, const std::function<CUresult()>& work) {
  std::vector<CUresult> results(count);
  std::latch start(static_cast<ptrdiff_t>(count));
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (CUresult& result : results) {
    threads.emplace_back([&] {
      start.arrive_and_wait();
      result = work();
    });
  }
  for (std::thread& thread : threads) thread.join();
  return *std::max_element(results.begin(), results.end());
}

// Allocates and frees 2 MiB in the background from now on.
CUresult Churn() {
  std::thread([] {
    Use(0);
    for (CUdeviceptr address = 0; cuMemAlloc(&address, 2 * kMiB) == CUDA_SUCCESS; usleep(5000)) {
      cuMemFree(address);
    }
  }).detach();
  return CUDA_SUCCESS;
}

// Leaves the rest of the commands to a second process, and keeps its memory meanwhile.
void HandOver(char** arguments) {
  pid_t child = 0;
  std::cout << posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, environ) << std::endl;
  waitpid(child, nullptr, 0);
}

// Leaves the rest of the commands to a forked child.
CUresult Fork() {
  if (const pid_t child = fork(); child != 0) _exit(waitpid(child, nullptr, 0) == child ? 0 : 1);
  return CUDA_SUCCESS;
}

CUresult ExportAndImport() {
  int descriptor = -1;
  CUmemGenericAllocationHandle imported = 0;
  cuMemExportToShareableHandle(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  const CUresult result = cuMemImportFromShareableHandle(
      &imported, reinterpret_cast<void*>(descriptor), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  close(descriptor);
  return Keep(result, [=] { return cuMemRelease(imported); });
}

CUresult Obey(const std::string& command, size_t number) {
  const size_t size = number * kMiB;
  CUgraph graph = nullptr;
  const std::map<std::string, std::function<CUresult()>> commands = {
      {"use", [&] { return Use(static_cast<CUdevice>(number)); }},
      {"bytes", [&] { return Allocate("plain", number); }},
      {"init_on_threads", [&] { return OnThreads(number, [] { return REACH(cuInit)(0); }); }},
      {"create_on_1",
       [&] { return OnThreads(1, [&] { return Create(size, CU_MEM_LOCATION_TYPE_DEVICE, 1); }); }},
      // CU_MEM_LOCATION_TYPE_HOST_NUMA, which older headers lack. The id is that of a NUMA node.
      {"create_on_host", [&] { return Create(size, 3, 1); }},
      // Likewise CU_MEM_LOCATION_TYPE_DEVICE_LOCALITY_DOMAIN. The id has the device and the domain.
      {"create_in_domain_of_1", [&] { return Create(size, 6, 0x0201); }},
      {"fork", Fork},
      {"map",
       [&] {
         cuMemAddressReserve(&mapped, size, 0, 0, 0);
         return cuMemMap(mapped, size, 0, handle, 0);
       }},
      {"unmap", [&] { return cuMemUnmap(mapped, size); }},
      {"retain",
       [&] {
         return Keep(cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(mapped)),
                     [] { return cuMemRelease(handle); });
       }},
      {"import", ExportAndImport},
      {"free", [] { return Free(1); }},
      {"free_all", [] { return Free(frees.size()); }},
      {"churn", Churn},
      {"trim", [] { return cuMemPoolTrimTo(Pool(), 0); }},
      {"free_unknown", [&] { return REACH(cuMemFree_v2)(size); }},
      {"destroy_pool", [&] { return REACH(cuMemPoolDestroy)(Pool()); }},
      {"reset", [&] { return REACH(cuDevicePrimaryCtxReset_v2)(0); }},
      {"release", [&] { return REACH(cuDevicePrimaryCtxRelease_v2)(0); }},
      {"begin_capture",
       [&] {
         cuStreamCreate(&capturing, CU_STREAM_NON_BLOCKING);
         return cuStreamBeginCapture(capturing, CU_STREAM_CAPTURE_MODE_GLOBAL);
       }},
      {"end_capture", [&] { return cuStreamEndCapture(capturing, &graph); }},
  };
  return commands.contains(command) ? commands.at(command)() : Allocate(command, size);
}

// In MiB: the free memory, the total, and the device's size.
std::string Sizes() {
  size_t free = 0;
  size_t total = 0;
  size_t size = 0;
  REACH(cuMemGetInfo_v2)(&free, &total);
  REACH(cuDeviceTotalMem_v2)(&size, 0);
  return std::to_string(free / kMiB) + " " + std::to_string(total / kMiB) + " " +
         std::to_string(size / kMiB);
}

// In MiB: the free and the used memory and the total, by each version of the call.
std::string NvmlSizes() {
  void* device = nullptr;
  std::array<uint64_t, 3> first{};
  std::array<uint64_t, 5> second{};
  nvmlInit_v2();
  nvmlDeviceGetHandleByIndex_v2(0, &device);
  REACH(nvmlDeviceGetMemoryInfo)(device, first.data());
  REACH(nvmlDeviceGetMemoryInfo_v2)(device, second.data());
  std::string text;
  for (const uint64_t size : {first[1], first[2], first[0], second[3], second[4], second[1]}) {
    text += (text.empty() ? "" : " ") + std::to_string(size / kMiB);
  }
  return text;
}

}  // namespace

int main(int count, char** arguments) {
  route = count > 1 ? arguments[1] : "link";
  for (std::string line; std::getline(std::cin, line);) {
    std::string command;
    size_t number = 0;
    std::istringstream(line) >> command >> number;
    if (command == "pid") {
      std::cout << getpid() << std::endl;
    } else if (command == "hand_over") {
      HandOver(arguments);
    } else if (command == "nvml_sizes") {
      std::cout << NvmlSizes() << std::endl;
    } else if (command == "sizes") {
      std::cout << Sizes() << std::endl;
    } else {
      std::cout << Obey(command, number) << std::endl;
    }
  }
}
