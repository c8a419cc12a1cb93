#pragma once

#include <cuda.h>

#include "common/base/bytes.h"

// How much device memory the driver really uses for an allocation, which is what the agent reserves
// for it.
namespace mb::preload {

// The driver gives a large allocation whole pages, and packs small ones together.
Bytes Footprint(Bytes size);

// The row size that cuMemAllocPitch picks on present GPUs. It is known for sure only after the
// call.
Bytes LikelyPitch(Bytes width);

// An estimate, since the driver keeps an array's layout to itself. Zero for an array that gets its
// memory from handles.
Bytes ArrayFootprint(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels);

}  // namespace mb::preload
