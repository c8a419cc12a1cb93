#pragma once

#include "common/cuda/driver.h"

namespace mb {

// The properties with which cuMemCreate makes memory on `device` that can be exported to another
// process as a file descriptor.
inline CUmemAllocationProp ExportableOn(const Driver& driver, CUdevice device) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  // GPUDirect RDMA works on memory from cuMemAlloc, but on this memory only if the flag is set.
  int rdma = 0;
  driver.DeviceGetAttribute(&rdma, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                            device);
  properties.allocFlags.gpuDirectRDMACapable = rdma != 0 ? 1 : 0;
  return properties;
}

}  // namespace mb
