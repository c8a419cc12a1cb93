#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>

#include "absl/status/status.h"
#include "common/base/clock.h"

// Keeps the frees that the daemon has not answered, so that they can be sent again.
namespace mb::connection {

// Whether a call failed in a way that leaves open whether the daemon acted on it.
inline bool ReplyLost(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status);
}

// Whether a request that gives something back must be sent again. The daemon answers such a request
// with OutOfRange only while its user is at a limit of connections or calls.
inline bool Undelivered(const absl::Status& status) {
  return ReplyLost(status) || absl::IsOutOfRange(status);
}

// The queue of frees, and of other requests that give something back, which the daemon has not
// answered yet. They are sent again in order, so that a free never fails because the daemon is
// away.
// Threads: any, but only one calls Flush at a time.
class Backlog {
 public:
  // Sends one request, which must be safe to repeat.
  using Send = std::function<absl::Status()>;

  // Appends a request, and returns whether the backlog was empty before.
  bool Add(Send send);
  // Sends requests until one is undelivered, and returns whether none is left.
  bool Flush();

  // The position of the end of the queue, for Await. Zero if the queue is empty.
  uint64_t Mark() const;
  // Waits until the requests before `mark` have been answered. False if `deadline` comes first.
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
