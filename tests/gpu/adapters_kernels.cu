#include <thrust/reduce.h>
#include <thrust/sequence.h>

#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/device_vector.hpp>
#include <rmm/exec_policy.hpp>

#include "membroker/adapters/rmm.hpp"
#include "membroker/adapters/thrust.hpp"
#include "tests/gpu/adapters_kernels.h"

namespace mb::test {

int64_t SumWithRmm(int count, void* stream) {
  rmm::device_uvector<int64_t> numbers(count, Ref(stream));
  thrust::sequence(rmm::exec_policy(Ref(stream)), numbers.begin(), numbers.end());
  const rmm::device_buffer copy(numbers.data(), count * sizeof(int64_t), Ref(stream));
  const auto* first = static_cast<const int64_t*>(copy.data());
  return thrust::reduce(rmm::exec_policy(Ref(stream)), first, first + count);
}

int64_t SumWithRmmVector(int count) {
  const rmm::device_vector<int64_t> ones(count, 1);
  const int64_t* first = ones.data().get();
  return thrust::reduce(rmm::exec_policy(), first, first + count);
}

int64_t SumWithThrust(int count, const membroker::Heap& heap, void* stream) {
  using Allocator = membroker::ThrustAllocator<int64_t>;
  const thrust::device_vector<int64_t, Allocator> ones(count, 1, Allocator(heap));
  cudaDeviceSynchronize();
  membroker::ThrustAllocator<char> temporary(heap, stream);
  const int64_t* first = ones.data().get();
  return thrust::reduce(thrust::cuda::par(temporary).on(static_cast<cudaStream_t>(stream)), first,
                        first + count);
}

}  // namespace mb::test
