// Helpers that keep the library safe across fork and exit, and that tell threads apart.

#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace mb::stream {

// A member of this type tells its object whether it is now in a forked child of the process that
// made it. A forked child has none of its parent's threads, may find any lock held and must not
// call the driver, so it has to leave what it inherits untouched.
class ForkDetector {
 public:
  ForkDetector();

  // Whether the process has forked since construction, and this is the child. Costs one load, from
  // a cache line that only a fork writes.
  bool inherited() const { return forks_ != process_forks_.load(std::memory_order_relaxed); }

 private:
  alignas(64) static std::atomic<uint32_t> process_forks_;
  uint32_t forks_;
};

// The calling thread's number, which is never zero. Unlike a std::thread::id, it never passes to a
// later thread.
uint64_t ThreadNumber();

// The error for a call on an object that a forked child has inherited.
absl::Status InheritedError();

// Holds off the teardown of the driver and of other libraries while a background thread uses them:
// `exit` waits up to a second for the guards that exist. Construct a guard first, and then do the
// work only if Exiting() is false.
class ExitGuard {
 public:
  ExitGuard();
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;
  ~ExitGuard();

  // Registers the exit handler that does the waiting. Handlers run in reverse order, so call this
  // after starting each library whose teardown must wait.
  static void Arm();
  static bool Exiting();
};

}  // namespace mb::stream
