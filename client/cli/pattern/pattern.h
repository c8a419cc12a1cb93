#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "common/cuda/driver.h"

// A test pattern of 32-bit words, which shows whether memory has kept its contents. The CPU or GPU
// kernels write and check it. `hold`, `doctor`, the demo and the tests use it.
namespace mb::cli {

constexpr uint32_t PatternWord(uint32_t seed, uint64_t index) {
  return seed + static_cast<uint32_t>(index) * 2654435761U;
}

void FillPattern(std::span<uint32_t> words, uint32_t seed);

// Returns the number of words that differ from the pattern.
uint64_t VerifyPattern(std::span<const uint32_t> words, uint32_t seed);

// The GPU kernels that write and check the pattern, loaded into one CUDA context. That context must
// be current for every call.
// Ownership: the module and a small counter in device memory last as long as the context, so this
// object may be copied freely.
// Threads: any, but only one Verify() at a time, since all calls share the counter.
class PatternKernels {
 public:
  static absl::StatusOr<PatternKernels> Load(const Driver& driver);

  // These three only queue work on `stream`.
  absl::Status Fill(CUdeviceptr address, uint64_t words, uint32_t seed, CUstream stream) const;
  // Rewrites the pattern until `span` has passed, and at least once.
  absl::Status SpinFill(CUdeviceptr address, uint64_t words, uint32_t seed, Duration span,
                        CUstream stream) const;
  // Adds the number of wrong words to the 32-bit word at `mismatches`.
  absl::Status CountMismatches(CUdeviceptr address, uint64_t words, uint32_t seed,
                               CUdeviceptr mismatches, CUstream stream) const;

  // Waits for `stream`, and returns the number of wrong words.
  absl::StatusOr<uint64_t> Verify(CUdeviceptr address, uint64_t words, uint32_t seed,
                                  CUstream stream) const;

 private:
  explicit PatternKernels(const Driver& driver) : driver_(&driver) {}

  // A kernel with three parameters ignores `extra`.
  absl::Status Launch(CUfunction kernel, CUdeviceptr address, uint64_t words, uint32_t seed,
                      uint64_t extra, CUstream stream) const;

  const Driver* driver_;
  CUfunction fill_ = nullptr;
  CUfunction verify_ = nullptr;
  CUfunction spin_fill_ = nullptr;
  CUdeviceptr counter_ = 0;
};

}  // namespace mb::cli
