#pragma once

#include <cuda.h>

#include "common/base/bytes.h"

// How much of the device an allocation takes.
namespace mb::preload {

// The driver gives a large allocation whole pages, and packs small ones together.
Bytes Footprint(Bytes size);

// The driver picks the pitch; this is what it picks on present GPUs.
Bytes LikelyPitch(Bytes width);

// An estimate, since the driver keeps an array's layout to itself. Zero for an array that gets its
// memory from handles.
Bytes ArrayFootprint(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels);

}  // namespace mb::preload
