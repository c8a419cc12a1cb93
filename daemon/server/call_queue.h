#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <unordered_map>

#include "daemon/server/event_loop.h"

namespace mb::server {

// Starts the calls that have arrived, each process's in order and the processes in turn, so one
// that floods the daemon lengthens only its own queue. A process that leaves much unread waits
// until it has read that. Ownership: borrows the loop, and must live for as long as that runs.
// Threads: the loop's.
class CallQueue {
 public:
  static constexpr uint64_t kMostUnread = 8 << 20;

  explicit CallQueue(EventLoop& loop) : loop_(loop) {}

  // Every call must be ended, whether or not it has started.
  void Add(uint64_t process, uint64_t call, std::function<void()> start);
  void End(uint64_t process, uint64_t call);

  // The call's reply takes, or is expected to take, this many bytes until the call ends.
  void Weigh(uint64_t process, uint64_t call, uint64_t bytes);
  uint64_t Unread(uint64_t process) const { return lanes_.at(process).unread; }

 private:
  struct Entry {
    uint64_t arrival = 0;
    uint64_t weight = 0;
  };
  struct Lane {
    std::map<uint64_t, std::function<void()>> waiting;  // By arrival.
    std::map<uint64_t, Entry> calls;                    // Started or not.
    uint64_t unread = 0;
    bool listed = false;  // In `turns_`.
  };

  void Review(uint64_t process);
  void Serve();

  EventLoop& loop_;
  std::unordered_map<uint64_t, Lane> lanes_;
  std::deque<uint64_t> turns_;
  uint64_t arrivals_ = 0;
  bool posted_ = false;
};

}  // namespace mb::server
