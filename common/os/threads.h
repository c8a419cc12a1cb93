#pragma once

#include <csignal>
#include <functional>

#include "absl/status/status.h"

// Background threads inside somebody else's program.
namespace mb {

// Blocks all signals in the calling thread until the end of the scope. Threads that start meanwhile
// inherit that, and so take none of the program's signals.
class ScopedSignalBlock {
 public:
  ScopedSignalBlock();
  ScopedSignalBlock(const ScopedSignalBlock&) = delete;
  ScopedSignalBlock& operator=(const ScopedSignalBlock&) = delete;
  ~ScopedSignalBlock();

 private:
  sigset_t before_{};
};

// Runs `work` on a detached thread that takes no signals. `name` must be a literal of at most 15
// characters. The error names the limits that can be the cause.
absl::Status StartThread(const char* name, std::function<void()> work);

}  // namespace mb
