#pragma once

#include <cuda.h>

#include "common/base/bytes.h"

// Stream-ordered pools, and the memory of graphs. Everything here takes the process's lock as held.
namespace mb::fake_cuda {

// The host has seen its frees finish, so each pool falls to its release threshold.
void SettlePools();

// Makes the current device's graph memory at least this large, as a launch does.
CUresult ReserveGraphMemory(Bytes size);

}  // namespace mb::fake_cuda
