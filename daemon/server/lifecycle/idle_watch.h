#pragma once

#include <functional>
#include <string>

#include "daemon/server/runtime/event_loop.h"

namespace mb::server {

// Implements --exit-when-idle: calls `stop` once nobody has used the daemon for `span`. It first
// takes the start lock, which `membroker run` holds while it looks for a daemon, and keeps that
// lock until the process is gone. So a `membroker run` that is just arriving either keeps this
// daemon alive, or finds it gone and starts another.
// Ownership: borrows the loop, and must live for as long as the loop runs.
// Threads: only the event loop's.
class IdleWatch {
 public:
  // `used` tells whether the daemon is in use, or was since the last call.
  IdleWatch(EventLoop& loop, std::string socket, Duration span, std::function<bool()> used,
            std::function<void()> stop);

 private:
  void CheckLater();
  void Check();

  EventLoop& loop_;
  const std::string socket_;
  const Duration span_;
  const std::function<bool()> used_;
  const std::function<void()> stop_;
  Instant last_use_ = SystemClock().Now();
};

}  // namespace mb::server
