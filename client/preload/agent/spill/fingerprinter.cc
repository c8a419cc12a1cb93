#include "client/preload/agent/spill/fingerprinter.h"

#include <algorithm>
#include <array>

#include "client/preload/agent/base/random.h"

namespace mb::preload {
namespace {

constexpr size_t kJobsPerLaunch = 512;
constexpr size_t kKeyOffset = kJobsPerLaunch * sizeof(FingerprintJob);

std::optional<FingerprintKey> RandomKey() {
  FingerprintKey key{};
  if (!FillWithRandom(key)) return std::nullopt;
  const auto reduce = [](Fingerprint& pair) {
    for (uint64_t& value : pair) value = (value & kFingerprintPrime) % kFingerprintPrime;
  };
  reduce(key.x);
  std::for_each(key.block.begin(), key.block.end(), reduce);
  std::for_each(key.thread.begin(), key.thread.end(), reduce);
  return key;
}

}  // namespace

bool Fingerprinter::Load() {
  if (!key_) key_ = RandomKey();
  Loaded& has = loaded_;
  return key_ &&
         (has.module != nullptr ||
          cuda_.ModuleLoadData(&has.module, kFingerprintPtx) == CUDA_SUCCESS) &&
         (has.kernel != nullptr ||
          cuda_.ModuleGetFunction(&has.kernel, has.module, "membroker_fingerprint") ==
              CUDA_SUCCESS) &&
         (has.scratch != 0 ||
          cuda_.MemAlloc(&has.scratch, kKeyOffset + sizeof(FingerprintKey)) == CUDA_SUCCESS);
}

bool Fingerprinter::Run(std::span<FingerprintJob> jobs, CUstream stream) {
  if (!Load() || !key_) return false;
  CUdeviceptr key = loaded_.scratch + kKeyOffset;
  std::array<void*, 2> parameters = {&loaded_.scratch, &key};
  bool queued = cuda_.MemcpyHtoDAsync(key, &*key_, sizeof *key_, stream) == CUDA_SUCCESS;
  for (size_t first = 0; queued && first < jobs.size(); first += kJobsPerLaunch) {
    const std::span batch = jobs.subspan(first, std::min(kJobsPerLaunch, jobs.size() - first));
    queued =
        cuda_.MemcpyHtoDAsync(loaded_.scratch, batch.data(), batch.size_bytes(), stream) ==
            CUDA_SUCCESS &&
        cuda_.LaunchKernel(loaded_.kernel, kFingerprintBlocks, batch.size(), 1, kFingerprintThreads,
                           1, 1, 0, stream, parameters.data(), nullptr) == CUDA_SUCCESS &&
        cuda_.MemcpyDtoHAsync(batch.data(), loaded_.scratch, batch.size_bytes(), stream) ==
            CUDA_SUCCESS;
  }
  return cuda_.AwaitStream(stream) == CUDA_SUCCESS && queued;
}

}  // namespace mb::preload
