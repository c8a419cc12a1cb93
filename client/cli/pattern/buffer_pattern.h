#pragma once

#include <cstdint>
#include <optional>

#include "client/cli/pattern/pattern.h"
#include "membroker/client.hpp"

namespace mb::cli {

// A device's primary context, kept for the life of the process.
absl::StatusOr<CUcontext> RetainContext(const Driver& driver, int ordinal);

// Writes and checks the pattern in buffers of one device, on either backend. Host memory is only
// sampled past its first 64 MiB, so that a pretend GPU may be larger than the machine's memory.
// Ownership: keeps the device's primary context for the life of the process. Threads: one.
class BufferPattern {
 public:
  // Makes the context now if it can, since a grant may leave no room for one.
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
