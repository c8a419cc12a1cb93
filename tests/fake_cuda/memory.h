#pragma once

#include <cuda.h>

#include <cstddef>

#include "tests/fake_cuda/process.h"

namespace mb::fake_cuda {

// A device address is the host address of the allocation's mapping.
template <typename T>
T* HostPointer(CUdeviceptr address) {
  return reinterpret_cast<T*>(address);
}

enum class Use { kRead, kWrite };

// Whether the range is mapped for this use. For queued work: it takes the lock itself.
bool IsMapped(CUdeviceptr address, size_t size, Use use);
// The same for what cuMemMap has mapped. Takes the lock as held.
bool HasVirtualAccess(CUdeviceptr address, size_t size, Use use);

// What cuMemAlloc and cuMemFree do. These take the lock as held.
CUresult AllocateMemory(CUdeviceptr* address, size_t size);
CUresult FreeMemory(Lock& lock, CUdeviceptr address);

// Addresses with no memory behind them.
CUresult ReserveAddresses(CUdeviceptr* address, size_t size);

// Frees and closes all of a context's memory. Takes the lock as held.
void UnmapAll(CUcontext context);

}  // namespace mb::fake_cuda
