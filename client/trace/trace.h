#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/bytes.h"

namespace mb::trace {

// An allocation or a free.
struct Step {
  uint64_t bytes = 0;  // The block's, also when it is freed.
  uint32_t slot = 0;   // Names the block while it is live; a later block takes the slot over.
  uint32_t stream : 31 = 0;
  uint32_t frees : 1 = 0;
};

// A trace, ready to replay with an array of `slots` pointers. docs/traces.md has the formats.
// Invariant: every block is freed once. Those that the file leaves live are freed by further steps
// at the end, on their own streams, newest first.
struct Trace {
  std::vector<Step> steps;
  std::vector<uint64_t> lines;  // The file's line for each step but those further ones.
  uint32_t slots = 0;
  uint32_t streams = 0;  // Numbered from 0, as they appear.
  uint64_t allocations = 0;
  Bytes peak_live;
};

// Reads membroker's CSV or RMM's log, from a file or a pipe. Every fault of the file is
// InvalidArgument, and names the path and the line.
absl::StatusOr<Trace> Read(const std::string& path);

}  // namespace mb::trace
