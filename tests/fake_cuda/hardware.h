#pragma once

#include "common/base/bytes.h"

namespace mb::fake_cuda {

// The values of CUcomputemode and nvmlComputeMode_t.
enum class ComputeMode { kDefault = 0, kProhibited = 2, kExclusiveProcess = 3 };

// What kind of device one of the machine's GPUs is. All zeros is an ordinary card.
struct Hardware {
  ComputeMode mode = ComputeMode::kDefault;
  // Processes use it as MPS clients, unless their CUDA_MPS_PIPE_DIRECTORY names a missing folder.
  // Only NVML's list for MPS has those, and for the compute mode they count as one process.
  bool mps = false;
  // A MIG instance. All of a machine's instances belong to one GPU.
  bool mig = false;
  // It uses the host's memory, and NVML has no figures for that.
  bool integrated = false;
  // The NUMA node that its memory is, if this is not zero.
  int numa_node = 0;
  // What the driver reports as used, though allocations can have it.
  Bytes page_cache;
  // What it reports as free, though no allocation can have it.
  Bytes kept_back;
};

}  // namespace mb::fake_cuda
