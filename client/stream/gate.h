#pragma once

#include "absl/status/statusor.h"

namespace mb::stream {

// A point in some work, which tells when the memory that the work uses may be given up.
// Threads: both methods may be called from any thread, with none of our locks held.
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
