#include "client/cli/pattern/pattern.h"

#include <algorithm>
#include <array>
#include <utility>

#include "client/cli/pattern/pattern_ptx.h"
#include "common/base/status_macros.h"

namespace mb::cli {
namespace {

constexpr unsigned kThreads = 256;
constexpr uint64_t kMaxBlocks = 1024;
// Blocks that are not resident together would each spin for the whole time, one after another.
// So few of them also leave most of the GPU to other streams.
constexpr uint64_t kMaxSpinningBlocks = 16;

}  // namespace

void FillPattern(std::span<uint32_t> words, uint32_t seed) {
  for (size_t i = 0; i < words.size(); ++i) words[i] = PatternWord(seed, i);
}

uint64_t VerifyPattern(std::span<const uint32_t> words, uint32_t seed) {
  uint64_t wrong = 0;
  for (size_t i = 0; i < words.size(); ++i) wrong += words[i] != PatternWord(seed, i) ? 1 : 0;
  return wrong;
}

absl::StatusOr<PatternKernels> PatternKernels::Load(const Driver& driver) {
  PatternKernels kernels(driver);
  CUmodule module = nullptr;
  MB_RETURN_IF_ERROR(driver.Check(driver.ModuleLoadData(&module, kPatternPtx), "cuModuleLoadData"));
  for (const auto& [kernel, name] : {std::pair{&kernels.fill_, "membroker_fill"},
                                     {&kernels.verify_, "membroker_verify"},
                                     {&kernels.spin_fill_, "membroker_spin_fill"}}) {
    MB_RETURN_IF_ERROR(
        driver.Check(driver.ModuleGetFunction(kernel, module, name), "cuModuleGetFunction"));
  }
  MB_RETURN_IF_ERROR(
      driver.Check(driver.MemAlloc(&kernels.counter_, sizeof(uint32_t)), "cuMemAlloc"));
  return kernels;
}

absl::Status PatternKernels::Launch(CUfunction kernel, CUdeviceptr address, uint64_t words,
                                    uint32_t seed, uint64_t extra, CUstream stream) const {
  const auto blocks = static_cast<unsigned>(std::clamp<uint64_t>(
      words / kThreads, 1, kernel == spin_fill_ ? kMaxSpinningBlocks : kMaxBlocks));
  std::array<void*, 4> parameters = {&address, &words, &seed, &extra};
  return driver_->Check(driver_->LaunchKernel(kernel, blocks, 1, 1, kThreads, 1, 1, 0, stream,
                                              parameters.data(), nullptr),
                        "cuLaunchKernel");
}

absl::Status PatternKernels::Fill(CUdeviceptr address, uint64_t words, uint32_t seed,
                                  CUstream stream) const {
  return Launch(fill_, address, words, seed, 0, stream);
}

absl::Status PatternKernels::SpinFill(CUdeviceptr address, uint64_t words, uint32_t seed,
                                      Duration span, CUstream stream) const {
  return Launch(spin_fill_, address, words, seed, span.count(), stream);
}

absl::Status PatternKernels::CountMismatches(CUdeviceptr address, uint64_t words, uint32_t seed,
                                             CUdeviceptr mismatches, CUstream stream) const {
  return Launch(verify_, address, words, seed, mismatches, stream);
}

absl::StatusOr<uint64_t> PatternKernels::Verify(CUdeviceptr address, uint64_t words, uint32_t seed,
                                                CUstream stream) const {
  // In pieces, or 16 GiB of wrong words would wrap the counter back to zero.
  constexpr uint64_t kWordsPerLaunch = uint64_t{1} << 31;
  uint64_t wrong = 0;
  for (uint64_t first = 0; first < words; first += kWordsPerLaunch) {
    // A kernel zeroes the counter, because a copy is not ordered with a non-blocking stream.
    MB_RETURN_IF_ERROR(Fill(counter_, 1, 0, stream));
    MB_RETURN_IF_ERROR(CountMismatches(address + first * sizeof(uint32_t),
                                       std::min(kWordsPerLaunch, words - first),
                                       PatternWord(seed, first), counter_, stream));
    MB_RETURN_IF_ERROR(driver_->Check(driver_->StreamSynchronize(stream), "cuStreamSynchronize"));
    uint32_t count = 0;
    MB_RETURN_IF_ERROR(
        driver_->Check(driver_->MemcpyDtoH(&count, counter_, sizeof count), "cuMemcpyDtoH"));
    wrong += count;
  }
  return wrong;
}

}  // namespace mb::cli
