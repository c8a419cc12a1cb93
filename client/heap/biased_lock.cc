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

constexpr uint32_t kFirstPrice = 1 << 10;
constexpr uint32_t kHighestPrice = 1 << 16;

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

bool BiasedLock::CanFavour() {
  static const bool can = HasQuickBarrier();
  return can;
}

BiasedLock::BiasedLock() : price_(CanFavour() ? kFirstPrice : 0) {}

void BiasedLock::lock() {
  if (common_.taken.exchange(true, std::memory_order_acquire)) [[unlikely]] {
    SpinUntil([&] {
      return !common_.taken.load(std::memory_order_relaxed) &&
             !common_.taken.exchange(true, std::memory_order_acquire);
    });
  }
  if (last_ == ThisThread()) return;
  last_ = ThisThread();
  streak_ = 0;
  const Seat* seat = favoured_.load(std::memory_order_relaxed);
  if (seat == &common_) return;
  // Either the favoured thread's second look sees this store, or its seat shows as taken below.
  favoured_.store(&common_, std::memory_order_seq_cst);
  FenceAllThreads();
  SpinUntil([&] { return !seat->taken.load(std::memory_order_acquire); });
  price_ = std::min(2 * price_, kHighestPrice);
}

BiasedLock::Seat& BiasedLock::EnterSlow() {
  lock();
  if (++streak_ != price_ || price_ == 0) return common_;
  for (Seat& seat : seats_) {
    if (seat.thread == nullptr) seat.thread = last_;
    if (seat.thread != last_) continue;
    favoured_.store(&seat, std::memory_order_release);
    break;
  }
  return common_;
}

}  // namespace mb::heap
