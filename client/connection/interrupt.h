#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "absl/status/status.h"
#include "common/base/clock.h"

// Lets a program give up a wait inside the library, for example on Ctrl-C. A thread installs a
// check with membroker_set_interrupt_check, and its waits call that check every kCheckPeriod.
// Everything here concerns the calling thread only.
namespace mb::connection {

inline constexpr std::chrono::milliseconds kCheckPeriod{20};

struct InterruptCheck {
  int32_t (*interrupted)(void* user) = nullptr;
  void* user = nullptr;
};

// Installs the calling thread's check, and returns the previous one.
InterruptCheck SetInterruptCheck(InterruptCheck check);

// Marks a scope in which the thread's waits may be given up. Calls outside such a scope, such as
// frees, always finish.
class Interruptible {
 public:
  Interruptible();
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

 private:
  const bool outer_;
};

// When a waiting thread should next call CheckInterrupt; kNever if it need not.
Instant NextInterruptCheck();

// Calls the thread's check, and returns Cancelled if it gives the wait up. The check may block and
// may call the library, so the thread must hold no lock, and must not be doing anything that other
// calls wait for.
absl::Status CheckInterrupt();

// As `changed.wait_until`, inside an Interruptible. OK once `ready()` or at the deadline.
template <typename Ready>
absl::Status AwaitOrInterrupt(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
                              Instant deadline, const Ready& ready) {
  while (true) {
    const Instant until = std::min(deadline, NextInterruptCheck());
    if (changed.wait_until(lock, until, ready) || until == deadline) return absl::OkStatus();
    lock.unlock();
    absl::Status verdict = CheckInterrupt();
    lock.lock();
    if (!verdict.ok()) return verdict;
  }
}

}  // namespace mb::connection
