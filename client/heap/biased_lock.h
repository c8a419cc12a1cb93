#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace mb::heap {

// A spin lock that a thread which keeps taking it alone gets to take without an atomic instruction,
// which would cost as much as the rest of an allocation. Another thread first ends that favour with
// the membarrier system call, which does the favoured thread's fencing for it. Each time that this
// happens, the favour takes longer to earn. Where the call is missing or slow, nobody is favoured.
// It is not recursive.
class BiasedLock {
  struct Seat;

 public:
  // Holds the lock, and counts towards the favour.
  class Guard {
   public:
    explicit Guard(BiasedLock& lock) : seat_(lock.Enter()) {}
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() { seat_.taken.store(false, std::memory_order_release); }

   private:
    Seat& seat_;
  };

  // The first one in a process may take milliseconds.
  BiasedLock();

  // For the slow paths.
  void lock();
  void unlock() { common_.taken.store(false, std::memory_order_release); }

  // Whether the calling thread is favoured.
  bool favours_caller() const { return favoured_.load()->thread == ThisThread(); }
  static bool CanFavour();

 private:
  // A seat never passes to another thread, since one that has lost the favour may yet write to it.
  struct Seat {
    const void* thread = nullptr;
    std::atomic<bool> taken = false;
  };

  static const void* ThisThread() { return __builtin_thread_pointer(); }

  Seat& Enter() {
    Seat* seat = favoured_.load(std::memory_order_acquire);
    if (seat->thread == ThisThread()) [[likely]] {
      seat->taken.store(true, std::memory_order_relaxed);
      std::atomic_signal_fence(std::memory_order_seq_cst);
      if (favoured_.load(std::memory_order_acquire) == seat) [[likely]] {
        return *seat;
      }
      seat->taken.store(false, std::memory_order_release);
    }
    return EnterSlow();
  }
  [[gnu::noinline]] Seat& EnterSlow();

  Seat common_;  // Whoever is not favoured competes for this one.
  std::atomic<Seat*> favoured_ = &common_;

  // Guarded by `common_`.
  const void* last_ = nullptr;
  uint32_t streak_ = 0;
  uint32_t price_;  // The streak that earns the favour.
  std::array<Seat, 16> seats_;
};

}  // namespace mb::heap
