#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace mb::heap {

// A spin lock that becomes biased towards a thread which keeps taking it alone. That thread then
// locks without an atomic read-modify-write instruction, which would cost as much as the rest of an
// allocation. Another thread must first revoke the bias with the membarrier system call, which runs
// the memory fence that the biased thread leaves out. Each revocation doubles the number of
// acquisitions that earn the bias, up to a limit. Where membarrier is missing or slow, this is an
// ordinary spin lock. It is not recursive.
class BiasedLock {
  struct Slot;

 public:
  // Holds the lock. Only acquisitions through a Guard earn and use the bias.
  class Guard {
   public:
    explicit Guard(BiasedLock& lock) : slot_(lock.Acquire()) {}
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() { slot_.taken.store(false, std::memory_order_release); }

   private:
    Slot& slot_;
  };

  // The first construction in a process tests membarrier, which may take milliseconds.
  BiasedLock();

  // For slow paths, through std::lock_guard. Revokes any other thread's bias.
  void lock();
  void unlock() { shared_slot_.taken.store(false, std::memory_order_release); }

  bool biased_to_caller() const { return biased_slot_.load()->thread == ThisThread(); }
  // Whether this system has a membarrier that is quick enough.
  static bool CanBias();

 private:
  // The flag that a holder of the lock sets. Each biased thread has its own. A slot never passes to
  // another thread, since a thread that has just lost the bias may still write to it.
  struct Slot {
    const void* thread = nullptr;
    std::atomic<bool> taken = false;
  };

  static const void* ThisThread() { return __builtin_thread_pointer(); }

  Slot& Acquire() {
    Slot* slot = biased_slot_.load(std::memory_order_acquire);
    if (slot->thread == ThisThread()) [[likely]] {
      slot->taken.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      if (biased_slot_.load(std::memory_order_acquire) == slot) [[likely]] {
        return *slot;
      }
      slot->taken.store(false, std::memory_order_release);
    }
    return AcquireSlow();
  }
  [[gnu::noinline]] Slot& AcquireSlow();

  Slot shared_slot_;  // Threads without the bias compete for this one.
  std::atomic<Slot*> biased_slot_ = &shared_slot_;  // The shared slot while there is no bias.

  // Guarded by `shared_slot_`.
  const void* last_thread_ = nullptr;
  uint32_t streak_ = 0;      // Acquisitions in a row by `last_thread_`.
  uint32_t bias_threshold_;  // The streak that earns the bias; zero for never.
  std::array<Slot, 16> slots_;
};

}  // namespace mb::heap
