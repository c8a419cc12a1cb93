#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <unordered_map>

#include "daemon/server/runtime/event_loop.h"

namespace mb::server {

// Schedules the gRPC calls that have arrived fairly: each process's calls start in order, and the
// processes take turns. So a process that floods the daemon lengthens only its own queue. A process
// with kMaxUnreadBytes of unread replies waits until it has read some.
// Ownership: borrows the loop, and must live for as long as the loop runs.
// Threads: only the event loop's.
class CallQueue {
 public:
  static constexpr uint64_t kMaxUnreadBytes = 8 << 20;

  explicit CallQueue(EventLoop& loop) : loop_(loop) {}

  // Queues a call; `start` runs when its turn comes. Every call must be ended with End(), whether
  // or not it has started.
  void Add(uint64_t process, uint64_t call, std::function<void()> start);
  void End(uint64_t process, uint64_t call);

  // Counts `bytes`, the actual or expected size of the call's reply, as unread until the call ends.
  void SetReplySize(uint64_t process, uint64_t call, uint64_t bytes);
  uint64_t Unread(uint64_t process) const { return queues_.at(process).unread; }

 private:
  struct Entry {
    uint64_t arrival = 0;
    uint64_t reply_bytes = 0;
  };
  struct ProcessQueue {
    std::map<uint64_t, std::function<void()>> waiting;  // By arrival.
    std::map<uint64_t, Entry> calls;                    // Started or not.
    uint64_t unread = 0;
    bool is_ready = false;  // In `ready_`.
  };

  void Schedule(uint64_t process);
  void Serve();

  EventLoop& loop_;
  std::unordered_map<uint64_t, ProcessQueue> queues_;
  std::deque<uint64_t> ready_;
  uint64_t arrivals_ = 0;
  bool posted_ = false;
};

}  // namespace mb::server
