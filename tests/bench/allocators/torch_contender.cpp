// PyTorch's caching allocator. Its C++ interface changes between releases, so bench.py compiles
// this file against the torch that is installed where it runs. The environment configures the
// allocator.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include "tests/bench/allocators/contender.h"

namespace mb::bench {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

class Caching {
 public:
  explicit Caching(const Setup& setup) : streams_(setup.streams) {
    caching::init(c10::cuda::device_count());
    caching::resetPeakStats(0);
  }
  ~Caching() { caching::emptyCache(); }

  void* Allocate(uint64_t bytes, uint32_t stream) {
    return caching::raw_alloc_with_stream(bytes, static_cast<cudaStream_t>(streams_[stream]));
  }
  static void Free(void* block, uint64_t /*bytes*/, uint32_t /*stream*/) {
    caching::raw_delete(block);
  }
  static std::optional<uint64_t> PeakBytes() {
    return caching::getDeviceStats(0).reserved_bytes.front().peak;
  }

 private:
  std::vector<void*> streams_;
};

}  // namespace

Contender* MakeContender(const Setup& setup) {
  return setup.variant == "caching" ? new Inlined<Caching>(setup) : nullptr;
}

}  // namespace mb::bench
