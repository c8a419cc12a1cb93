#pragma once

#include <cstdint>
#include <optional>

#include "client/cli/pattern/pattern.h"
#include "membroker/client.hpp"

// Fills a membroker::Buffer with a test pattern, and checks later that the pattern is intact.
namespace mb::cli {

// Retains the primary CUDA context of the device `ordinal`. It is never released.
absl::StatusOr<CUcontext> RetainContext(const Driver& driver, int ordinal);

// Writes and checks the test pattern of pattern.h in the buffers of one device, on the cuda or the
// host backend. Past the first 64 MiB of a host buffer only samples are touched, so that a
// simulated GPU may be larger than the machine's memory.
// Ownership: keeps the device's primary context for the life of the process.
// Threads: one.
class BufferPattern {
 public:
  // Tries to create the CUDA context at once, because the GPU may have no room for one after the
  // caller has allocated its buffer.
  BufferPattern(const membroker::Client& client, int device);

  absl::Status Fill(const membroker::Buffer& buffer);
  // DataLoss if any word is wrong.
  absl::Status Verify(const membroker::Buffer& buffer);

 private:
  absl::Status PrepareGpu();

  std::optional<int> ordinal_;  // Absent on the host backend.
  const Driver* driver_ = nullptr;
  CUcontext context_ = nullptr;
  std::optional<PatternKernels> kernels_;
};

}  // namespace mb::cli
