#pragma once

#include <cuda.h>

// The exported calls that cuda.h declares under other names, or only for some programs.
#undef cuGetProcAddress
extern "C" {
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags);
CUresult cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t size, CUstream stream);
CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                      CUstream stream);
CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream);
CUresult cuGraphUpload_ptsz(CUgraphExec executable, CUstream stream);
CUresult cuGraphLaunch_ptsz(CUgraphExec executable, CUstream stream);
}
