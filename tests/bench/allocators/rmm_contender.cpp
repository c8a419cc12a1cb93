// RMM's pool and arena, and membroker as an RMM resource. Each is called by its own type, which
// saves the indirect call that RMM's containers make.

#include <rmm/cuda_device.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "membroker/adapters/rmm.hpp"
#include "tests/bench/allocators/contender.h"

namespace mb::bench {
namespace {

using Arena = rmm::mr::arena_memory_resource;
using Pool = rmm::mr::pool_memory_resource;

template <typename Resource>
class Calls {
 public:
  Calls(const Setup& setup, const Resource& resource)
      : streams_(setup.streams), resource_(resource) {}

  void* Allocate(uint64_t bytes, uint32_t stream) {
    return resource_.allocate(Ref(stream), bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }
  void Free(void* block, uint64_t bytes, uint32_t stream) {
    resource_.deallocate(Ref(stream), block, bytes, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }
  static std::optional<uint64_t> PeakBytes() { return std::nullopt; }

 protected:
  cuda::stream_ref Ref(uint32_t stream) const {
    return {static_cast<cudaStream_t>(streams_[stream])};
  }

  std::vector<void*> streams_;
  Resource resource_;
};

// It starts empty and never shrinks, so its size is its peak.
struct GrowingPool : Calls<Pool> {
  explicit GrowingPool(const Setup& setup)
      : Calls(setup, Pool(rmm::mr::cuda_memory_resource(), 0)) {}
  std::optional<uint64_t> PeakBytes() const { return resource_.pool_size(); }
};

class Brokered : public Calls<membroker::RmmResource> {
 public:
  Brokered(const Setup& setup, const membroker::Client& client)
      : Calls(setup, membroker::RmmResource(client)) {
    const membroker::Job job = resource_.AddJob(client.StartJob());
    for (void* stream : streams_) routes_.push_back(job.Attach(stream));
  }

 private:
  std::vector<membroker::Route> routes_;
};

}  // namespace

Contender* MakeContender(const Setup& setup) {
  const rmm::mr::cuda_memory_resource upstream;
  if (setup.variant == "pool") {
    return new Inlined<Calls<Pool>>(setup, Pool(upstream, rmm::percent_of_free_device_memory(50)));
  }
  if (setup.variant == "growing-pool") return new Inlined<GrowingPool>(setup);
  if (setup.variant == "arena") return new Inlined<Calls<Arena>>(setup, Arena(upstream));
  if (setup.variant == "membroker") {
    return new Inlined<Brokered>(setup, membroker::Client::Connect({.socket = setup.socket}));
  }
  return nullptr;
}

}  // namespace mb::bench
