#pragma once

#include "absl/status/statusor.h"

namespace mb::stream {

// Tells whether some asynchronous work has finished, and so whether the memory that it uses may be
// given up. A Fence is a gate on a CUDA stream; a program can implement others.
// Threads: both methods may be called from any thread, with none of the library's locks held.
class Gate {
 public:
  virtual ~Gate() = default;

  // Whether the work has finished. Never blocks. An error proves nothing either way.
  virtual absl::StatusOr<bool> Passed() = 0;

  // Blocks until the work has finished. An error means that this cannot be proved. Unavailable
  // means only that it cannot be waited for now, because a graph capture has to end first.
  virtual absl::Status Wait() = 0;
};

}  // namespace mb::stream
