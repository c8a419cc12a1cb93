#pragma once

#include <cuda.h>

#include "client/preload/interceptor.h"

// The driver calls that the agent makes for itself, as X(member, exported symbol, parameters).
// clang-format off
#define MB_AGENT_DRIVER_CALLS(X)                                                                 \
  X(DeviceGetCount, "cuDeviceGetCount", (int*))                                                  \
  X(DeviceGetUuid, "cuDeviceGetUuid_v2", (CUuuid*, CUdevice))                                    \
  X(CtxGetCurrent, "cuCtxGetCurrent", (CUcontext*))                                              \
  X(CtxGetDevice, "cuCtxGetDevice", (CUdevice*))                                                 \
  X(CtxPushCurrent, "cuCtxPushCurrent_v2", (CUcontext))                                          \
  X(CtxPopCurrent, "cuCtxPopCurrent_v2", (CUcontext*))                                           \
  X(CtxSynchronize, "cuCtxSynchronize", ())                                                      \
  X(PrimaryCtxGetState, "cuDevicePrimaryCtxGetState", (CUdevice, unsigned*, int*))               \
  X(PrimaryCtxRetain, "cuDevicePrimaryCtxRetain", (CUcontext*, CUdevice))                        \
  X(PrimaryCtxRelease, "cuDevicePrimaryCtxRelease_v2", (CUdevice))                               \
  X(MemGetInfo, "cuMemGetInfo_v2", (size_t*, size_t*))                                           \
  X(MemFree, "cuMemFree_v2", (CUdeviceptr))                                                      \
  X(MemFreeAsync, "cuMemFreeAsync", (CUdeviceptr, CUstream))                                     \
  X(StreamGetCtx, "cuStreamGetCtx", (CUstream, CUcontext*))                                      \
  X(StreamQuery, "cuStreamQuery", (CUstream))                                                    \
  X(StreamSynchronize, "cuStreamSynchronize", (CUstream))                                        \
  X(StreamIsCapturing, "cuStreamIsCapturing", (CUstream, CUstreamCaptureStatus*))                \
  X(ThreadExchangeCaptureMode, "cuThreadExchangeStreamCaptureMode", (CUstreamCaptureMode*))      \
  X(DeviceGetMemPool, "cuDeviceGetMemPool", (CUmemoryPool*, CUdevice))                           \
  X(DeviceGetDefaultMemPool, "cuDeviceGetDefaultMemPool", (CUmemoryPool*, CUdevice))             \
  X(MemPoolGetAttribute, "cuMemPoolGetAttribute", (CUmemoryPool, CUmemPool_attribute, void*))    \
  X(MemPoolTrimTo, "cuMemPoolTrimTo", (CUmemoryPool, size_t))                                    \
  X(GraphUpload, "cuGraphUpload", (CUgraphExec, CUstream))                                       \
  X(GetGraphMemAttribute, "cuDeviceGetGraphMemAttribute", (CUdevice, CUgraphMem_attribute, void*)) \
  X(GraphMemTrim, "cuDeviceGraphMemTrim", (CUdevice))
// clang-format on

namespace mb::preload {

// The driver's own functions, past the hooks. One that the driver lacks returns an error.
struct Cuda {
  explicit Cuda(FindSymbol find);

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments form a declaration.
#define MB_CUDA_MEMBER(member, symbol, parameters) CUresult(*member) parameters = nullptr;
  MB_AGENT_DRIVER_CALLS(MB_CUDA_MEMBER)
#undef MB_CUDA_MEMBER

  struct Place {
    CUcontext context = nullptr;
    CUdevice device = 0;
  };
  // A call that cannot be placed cannot be charged, so it must fail with the same error. Without a
  // usable context it would do so anyway.
  CUresult Current(Place& place) const;
  CUresult DeviceOf(CUstream stream, CUdevice& device) const;

  bool IsCapturing(CUstream stream) const;

  // Null unless the program has made it.
  CUcontext PrimaryContext(CUdevice device) const;
};

}  // namespace mb::preload
