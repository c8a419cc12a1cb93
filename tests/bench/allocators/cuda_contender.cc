// The CUDA runtime's two allocators.

#include <cuda_runtime_api.h>

#include <stdexcept>

#include "tests/bench/allocators/contender.h"

namespace mb::bench {
namespace {

void Check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

struct Malloc {
  static void* Allocate(uint64_t bytes, uint32_t /*stream*/) {
    void* block = nullptr;
    Check(cudaMalloc(&block, bytes));
    return block;
  }
  static void Free(void* block, uint64_t /*bytes*/, uint32_t /*stream*/) { Check(cudaFree(block)); }
  static std::optional<uint64_t> PeakBytes() { return std::nullopt; }
};

// The device's default pool, told never to give memory back.
class MallocAsync {
 public:
  explicit MallocAsync(const Setup& setup) : streams_(setup.streams) {
    Check(cudaDeviceGetDefaultMemPool(&pool_, 0));
    uint64_t threshold = UINT64_MAX;
    Check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold));
    uint64_t peak = 0;
    Check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &peak));
  }
  ~MallocAsync() {
    cudaDeviceSynchronize();
    cudaMemPoolTrimTo(pool_, 0);
  }

  void* Allocate(uint64_t bytes, uint32_t stream) {
    void* block = nullptr;
    Check(cudaMallocAsync(&block, bytes, static_cast<cudaStream_t>(streams_[stream])));
    return block;
  }
  void Free(void* block, uint64_t /*bytes*/, uint32_t stream) {
    Check(cudaFreeAsync(block, static_cast<cudaStream_t>(streams_[stream])));
  }
  std::optional<uint64_t> PeakBytes() const {
    uint64_t peak = 0;
    Check(cudaMemPoolGetAttribute(pool_, cudaMemPoolAttrReservedMemHigh, &peak));
    return peak;
  }

 private:
  std::vector<void*> streams_;
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace

Contender* MakeContender(const Setup& setup) {
  if (setup.variant == "malloc") return new Inlined<Malloc>();
  if (setup.variant == "async") return new Inlined<MallocAsync>(setup);
  return nullptr;
}

}  // namespace mb::bench
