#pragma once

#include <cstdint>
#include <cuda/stream>

#include "membroker/heap.hpp"

// The part of adapters_test.cpp that needs nvcc. Each adds `count` numbers up on the GPU.
namespace mb::test {

inline cuda::stream_ref Ref(void* stream) { return {static_cast<cudaStream_t>(stream)}; }

// From 0 upwards, in a device_uvector and a device_buffer of RMM's current resource.
int64_t SumWithRmm(int count, void* stream);
// Ones, in RMM's device_vector on the default stream.
int64_t SumWithRmmVector(int count);
// Ones, with the vector and the algorithm's temporary memory from `heap`.
int64_t SumWithThrust(int count, const membroker::Heap& heap, void* stream);

}  // namespace mb::test
