#pragma once

#include <atomic>
#include <cstdint>

namespace mb::preload {

// What every driver call that can touch device memory passes through. The agent closes it before it
// moves memory to the host, and keeps it closed until all of that is back.
// Threads: any. An open gate costs a call two atomic additions.
class LaunchGate {
 public:
  // Counts the caller as inside. After false it must ask the agent whether it may go on, because
  // the gate is closed or watched.
  bool Enter() { return (state_.fetch_add(1) & (kClosed | kWatched)) == 0; }
  void Leave() { state_.fetch_sub(1); }

  // Calls that enter from now on see it.
  void Close() { state_.fetch_or(kClosed); }
  void Open() { state_.fetch_and(~kClosed); }
  bool closed() const { return (state_.load() & kClosed) != 0; }
  bool empty() const { return (state_.load() & kInside) == 0; }

  // Watching finds out whether there are calls, without a clock in each. The next one ends the
  // watch. Watch returns whether the gate has been quiet since the last Watch.
  bool Watch() { return IsQuiet(state_.fetch_or(kWatched)); }
  bool quiet() const { return IsQuiet(state_.load()); }
  void EndWatch() { state_.fetch_and(~kWatched); }

  // For a forked child, which has none of the threads that were inside.
  void Reset() { state_ = 0; }

 private:
  static constexpr uint32_t kClosed = 1U << 31;
  static constexpr uint32_t kWatched = 1U << 30;
  static constexpr uint32_t kInside = kWatched - 1;

  static bool IsQuiet(uint32_t state) { return (state & (kWatched | kInside)) == kWatched; }

  std::atomic<uint32_t> state_ = 0;
};

}  // namespace mb::preload
