#include "client/preload/agent/base/driver_api.h"

namespace mb::preload {
namespace {

template <typename... Parameters>
void Bind(CUresult (*&member)(Parameters...), void* function) {
  member = reinterpret_cast<CUresult (*)(Parameters...)>(function);
  if (member == nullptr) member = [](Parameters...) { return CUDA_ERROR_NOT_SUPPORTED; };
}

}  // namespace

DriverApi::DriverApi(FindSymbol find) {
#define MB_CUDA_BIND(member, symbol, parameters) Bind(member, find(symbol));
  MB_AGENT_DRIVER_CALLS(MB_CUDA_BIND)
#undef MB_CUDA_BIND
}

CUresult DriverApi::Current(ContextAndDevice& current) const {
  if (const CUresult result = CtxGetCurrent(&current.context); result != CUDA_SUCCESS)
    return result;
  return current.context == nullptr ? CUDA_ERROR_INVALID_CONTEXT : CtxGetDevice(&current.device);
}

CUresult DriverApi::DeviceOf(CUstream stream, CUdevice& device) const {
  ContextAndDevice current;
  CUresult result = Current(current);
  CUcontext context = nullptr;
  if (StreamGetCtx(stream, &context) == CUDA_SUCCESS &&
      (result != CUDA_SUCCESS || current.context != context) &&
      CtxPushCurrent(context) == CUDA_SUCCESS) {
    result = Current(current);
    CtxPopCurrent(&context);
  }
  device = current.device;
  return result;
}

int DriverApi::Attribute(CUdevice_attribute attribute, CUdevice device) const {
  int value = 0;
  return DeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? value : 0;
}

CUresult DriverApi::AwaitStream(CUstream stream) const {
  const CUresult result = StreamSynchronize(stream);
  while (result != CUDA_SUCCESS && StreamQuery(stream) == CUDA_ERROR_NOT_READY)
    StreamSynchronize(stream);
  return result;
}

CUcontext DriverApi::ContextOf(CUstream stream) const {
  CUcontext context = nullptr;
  return StreamGetCtx(stream, &context) == CUDA_SUCCESS ? context : nullptr;
}

bool DriverApi::IsCapturing(CUstream stream) const {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  return StreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

CUcontext DriverApi::PrimaryContext(CUdevice device) const {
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
