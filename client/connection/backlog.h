#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "absl/status/status.h"
#include "common/base/clock.h"

namespace mb::connection {

// Whether a call failed in a way that leaves open whether the daemon acted on it.
inline bool ReplyLost(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

// Whether a request that gives something back must be sent again. The daemon finds those out of
// range only while their user is at a limit of connections or calls.
inline bool Undelivered(const absl::Status& status) {
  return ReplyLost(status) || absl::IsOutOfRange(status);
}

// Requests that give something back and have not been answered yet, oldest first.
// Threads: any, but only one calls Flush at a time.
class Backlog {
 public:
  // Sends one request, which must be safe to repeat.
  using Send = std::function<absl::Status()>;

  // Returns whether it is the only one.
  bool Add(Send send);
  // Sends requests until one is undelivered, and returns whether none is left.
  bool Flush();

  // Names the requests that are there now. Zero if there are none.
  uint64_t Mark() const;
  // Whether those have been answered by `deadline`.
  bool Await(uint64_t mark, Instant deadline);
  // How the latest send went.
  absl::Status outcome() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<Send> sends_;
  uint64_t answered_ = 0;
  absl::Status outcome_;
};

}  // namespace mb::connection
