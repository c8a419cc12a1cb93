#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "client/preload/agent/accounting/reservation_tracker.h"

namespace mb::preload {

// Decides which refused allocations are printed for the user. A framework answers a refusal by
// dropping its cache and asking again, or by asking for a little less. So the line is held back for
// a moment, and dropped if such a retry succeeds.
// Threads: any.
class RefusalReporter {
 public:
  explicit RefusalReporter(std::function<void(const std::string&)> print)
      : print_(std::move(print)) {}

  void OnRefused(Bytes size, const RefusalMessage& refusal, Instant now);
  void OnGranted(Bytes size);

  // Prints the held-back line if its time has come by `now`. Returns when to call again.
  Instant Flush(Instant now);

 private:
  struct Notice {
    Bytes size;
    std::string text;
    Instant at;
  };

  void PrintPending();

  const std::function<void(const std::string&)> print_;
  std::mutex mutex_;
  std::optional<Notice> pending_;
  std::optional<Notice> last_printed_;
};

}  // namespace mb::preload
