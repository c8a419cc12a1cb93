// cuGetProcAddress. The library binds its own symbols, so it hands out its own functions whatever
// is preloaded, as the driver does.

#include "tests/fake_cuda/lookup.h"

#include <map>
#include <string>

#include "tests/fake_cuda/entry.h"

namespace mb::fake_cuda {
namespace {

// It knows the calls that allocate and free, a copy and a launch, and not the rest.
void* Find(const std::string& name, int version, cuuint64_t flags) {
#define FAKE_ENTRY(call) \
  { #call, reinterpret_cast < void*>(call) }
  const std::map<std::string, void*> calls = {
      FAKE_ENTRY(cuInit),
      FAKE_ENTRY(cuDeviceTotalMem_v2),
      FAKE_ENTRY(cuDevicePrimaryCtxRetain),
      FAKE_ENTRY(cuDevicePrimaryCtxRelease_v2),
      FAKE_ENTRY(cuDevicePrimaryCtxReset_v2),
      FAKE_ENTRY(cuMemGetInfo_v2),
      FAKE_ENTRY(cuMemAlloc_v2),
      FAKE_ENTRY(cuMemAllocPitch_v2),
      FAKE_ENTRY(cuMemAllocManaged),
      FAKE_ENTRY(cuMemFree_v2),
      FAKE_ENTRY(cuArrayCreate_v2),
      FAKE_ENTRY(cuArray3DCreate_v2),
      FAKE_ENTRY(cuArrayDestroy),
      FAKE_ENTRY(cuMipmappedArrayCreate),
      FAKE_ENTRY(cuMipmappedArrayDestroy),
      FAKE_ENTRY(cuMemCreate),
      FAKE_ENTRY(cuMemRelease),
      FAKE_ENTRY(cuMemPoolCreate),
      FAKE_ENTRY(cuMemPoolDestroy),
      FAKE_ENTRY(cuMemAllocAsync),
      FAKE_ENTRY(cuMemAllocAsync_ptsz),
      FAKE_ENTRY(cuMemAllocFromPoolAsync),
      FAKE_ENTRY(cuMemAllocFromPoolAsync_ptsz),
      FAKE_ENTRY(cuMemFreeAsync),
      FAKE_ENTRY(cuMemFreeAsync_ptsz),
      FAKE_ENTRY(cuGraphAddMemAllocNode),
      FAKE_ENTRY(cuGraphUpload),
      FAKE_ENTRY(cuGraphUpload_ptsz),
      FAKE_ENTRY(cuGraphLaunch),
      FAKE_ENTRY(cuGraphLaunch_ptsz),
      FAKE_ENTRY(cuMemcpyDtoH_v2),
      FAKE_ENTRY(cuLaunchKernel),
      FAKE_ENTRY(cuGetProcAddress),
      FAKE_ENTRY(cuGetProcAddress_v2),
  };
#undef FAKE_ENTRY
  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  if (per_thread && calls.contains(name + "_ptsz")) return calls.at(name + "_ptsz");
  const bool too_old = name == "cuGetProcAddress" && version < 12000;
  if (!too_old && calls.contains(name + "_v2")) return calls.at(name + "_v2");
  return calls.contains(name) ? calls.at(name) : nullptr;
}

}  // namespace

FAKE_EXPORT CUresult cuGetProcAddress(const char* name, void** function, int version,
                                      cuuint64_t flags) {
  *function = Find(name, version, flags);
  return *function == nullptr ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

FAKE_EXPORT CUresult cuGetProcAddress_v2(const char* name, void** function, int version,
                                         cuuint64_t flags, CUdriverProcAddressQueryResult* status) {
  *function = Find(name, version, flags);
  if (status != nullptr) {
    *status =
        *function == nullptr ? CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND : CU_GET_PROC_ADDRESS_SUCCESS;
  }
  return CUDA_SUCCESS;
}

}  // namespace mb::fake_cuda
