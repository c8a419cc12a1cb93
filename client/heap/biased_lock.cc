#include "client/heap/biased_lock.h"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

namespace mb::heap {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint32_t kFirstBiasThreshold = 1 << 10;
constexpr uint32_t kMaxBiasThreshold = 1 << 16;

// Some sandboxes emulate the barrier by one that waits for the whole machine.
constexpr std::chrono::microseconds kSlowBarrier(500);

bool Membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

bool HasQuickBarrier() {
  if (!Membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)) return false;
  for (int tries = 0; tries < 3; ++tries) {
    const Clock::time_point start = Clock::now();
    if (!Membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return false;
    if (Clock::now() - start < kSlowBarrier) return true;
  }
  return false;
}

// Makes what every other thread has written so far visible to this one, and the reverse.
void FenceAllThreads() {
  if (Membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // The call has been forbidden since. Any running thread meets a timer interrupt in this time.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

template <typename Condition>
void SpinUntil(const Condition& condition) {
  constexpr int kSpins = 2000;
  for (int tries = 0; !condition(); tries = std::min(tries + 1, kSpins)) {
    // Sleeping, unlike yielding, lets a holder of lower priority run.
    if (tries == kSpins) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

}  // namespace

bool BiasedLock::CanBias() {
  static const bool can = HasQuickBarrier();
  return can;
}

BiasedLock::BiasedLock() : bias_threshold_(CanBias() ? kFirstBiasThreshold : 0) {}

void BiasedLock::lock() {
  if (shared_slot_.taken.exchange(true, std::memory_order_acquire)) [[unlikely]] {
    SpinUntil([&] {
      return !shared_slot_.taken.load(std::memory_order_relaxed) &&
             !shared_slot_.taken.exchange(true, std::memory_order_acquire);
    });
  }
  if (last_thread_ == ThisThread()) return;
  last_thread_ = ThisThread();
  streak_ = 0;
  const Slot* slot = biased_slot_.load(std::memory_order_relaxed);
  if (slot == &shared_slot_) return;
  // Either the biased thread's second load in Acquire sees this store, or its slot shows as taken
  // below.
  biased_slot_.store(&shared_slot_, std::memory_order_seq_cst);
  FenceAllThreads();
  SpinUntil([&] { return !slot->taken.load(std::memory_order_acquire); });
  bias_threshold_ = std::min(2 * bias_threshold_, kMaxBiasThreshold);
}

BiasedLock::Slot& BiasedLock::AcquireSlow() {
  lock();
  if (++streak_ != bias_threshold_ || bias_threshold_ == 0) return shared_slot_;
  for (Slot& slot : slots_) {
    if (slot.thread == nullptr) slot.thread = last_thread_;
    if (slot.thread != last_thread_) continue;
    biased_slot_.store(&slot, std::memory_order_release);
    break;
  }
  return shared_slot_;
}

}  // namespace mb::heap
