#pragma once

namespace mb::preload {

// The driver calls that do not pass the launch gate, by the starts of their names. They neither
// touch nor inspect a program's device memory. So a process that only polls, waits or cleans up, as
// at its exit, is idle, and does not bring its memory back. Every other call is gated, also one
// that is newer than this list. generate_gated_calls.py reads the list too.
inline constexpr const char* kUngatedCalls[] = {
    "cuCheckpoint",
    "cuCtxGet",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuDeviceCanAccessPeer",
    "cuDeviceComputeCapability",
    "cuDeviceGet",
    "cuDevicePrimaryCtxGetState",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy",
    "cuEventElapsedTime",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuFuncGet",
    "cuGetError",
    "cuGetExportTable",
    "cuGraphDestroy",
    "cuKernelGet",
    "cuLibraryUnload",
    "cuMemAddressFree",
    "cuMemAddressReserve",
    "cuMemFreeHost",
    "cuMemGetAllocationGranularity",
    "cuMemHostUnregister",
    "cuMemPoolGet",
    "cuModuleGetLoadingMode",
    "cuModuleUnload",
    "cuOccupancy",
    "cuStreamGet",
    "cuStreamIsCapturing",
    "cuStreamQuery",
    "cuStreamSynchronize",
    "cuStreamWaitEvent",
    "cuThreadExchangeStreamCaptureMode",
};

}  // namespace mb::preload
