#pragma once

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace mb::stream {

// Remembers the process that made an object. A forked child has none of its parent's threads, may
// find any lock held and must not call the driver, so it has to leave what it inherits untouched.
class Origin {
 public:
  Origin();

  // Costs one load, from a cache line that only a fork writes.
  bool inherited() const { return forks_ != process_forks_.load(std::memory_order_relaxed); }

 private:
  alignas(64) static std::atomic<uint32_t> process_forks_;
  uint32_t forks_;
};

// The calling thread's number, which is never zero. Unlike a std::thread::id, it never passes to a
// later thread.
uint64_t ThreadNumber();

// What a call on an inherited object returns.
absl::Status InheritedError();

// Holds off the teardown of the driver and of other libraries while a background thread uses them.
// `exit` waits a bounded time for the guards that exist. Take one, then check Exiting.
class ExitGuard {
 public:
  ExitGuard();
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;
  ~ExitGuard();

  // Registers the exit handler. Handlers run in reverse order, so call it after each library in
  // question has started.
  static void Arm();
  static bool Exiting();
};

}  // namespace mb::stream
