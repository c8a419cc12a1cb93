#include "client/preload/agent/queries.h"

namespace mb::preload {
namespace {

template <typename... Parameters>
void Bind(CUresult (*&member)(Parameters...), void* function) {
  member = reinterpret_cast<CUresult (*)(Parameters...)>(function);
  if (member == nullptr) member = [](Parameters...) { return CUDA_ERROR_NOT_SUPPORTED; };
}

}  // namespace

Cuda::Cuda(FindSymbol find) {
#define MB_CUDA_BIND(member, symbol, parameters) Bind(member, find(symbol));
  MB_AGENT_DRIVER_CALLS(MB_CUDA_BIND)
#undef MB_CUDA_BIND
}

CUresult Cuda::Current(Place& place) const {
  if (const CUresult result = CtxGetCurrent(&place.context); result != CUDA_SUCCESS) return result;
  return place.context == nullptr ? CUDA_ERROR_INVALID_CONTEXT : CtxGetDevice(&place.device);
}

CUresult Cuda::DeviceOf(CUstream stream, CUdevice& device) const {
  Place place;
  CUresult result = Current(place);
  CUcontext context = nullptr;
  if (StreamGetCtx(stream, &context) == CUDA_SUCCESS &&
      (result != CUDA_SUCCESS || place.context != context) &&
      CtxPushCurrent(context) == CUDA_SUCCESS) {
    result = Current(place);
    CtxPopCurrent(&context);
  }
  device = place.device;
  return result;
}

bool Cuda::IsCapturing(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return StreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUcontext Cuda::PrimaryContext(CUdevice device) const {
  unsigned flags = 0;
  int active = 0;
  CUcontext context = nullptr;
  if (PrimaryCtxGetState(device, &flags, &active) != CUDA_SUCCESS || active == 0 ||
      PrimaryCtxRetain(&context, device) != CUDA_SUCCESS) {
    return nullptr;
  }
  PrimaryCtxRelease(device);
  return context;
}

}  // namespace mb::preload
