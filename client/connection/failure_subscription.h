#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/connection/client_attachment.h"
#include "common/events/event.h"

namespace mb::connection {

// Receives the daemon's records of refused requests, for all the clients that this user may see. It
// reads only one message ahead of Next, so the daemon can count the records that a slow reader
// loses. It subscribes again after the daemon restarts. Thread-safe.
class FailureSubscription {
 public:
  struct Delivery {
    std::optional<Event> event;  // Absent if none came in time.
    uint64_t lost = 0;           // The records that were skipped since the previous delivery.
  };

  static absl::StatusOr<std::unique_ptr<FailureSubscription>> Open(
      const std::shared_ptr<ClientAttachment>& attachment);
  FailureSubscription(const FailureSubscription&) = delete;
  FailureSubscription& operator=(const FailureSubscription&) = delete;
  ~FailureSubscription() { Cancel(); }

  // Waits up to `wait` for the next record. Fails once the subscription has been cancelled, or once
  // the daemon has refused it and the remaining records have been taken.
  absl::StatusOr<Delivery> Next(Duration wait);
  void Cancel();

 private:
  class Feed;

  explicit FailureSubscription(std::shared_ptr<Feed> feed) : feed_(std::move(feed)) {}

  const std::shared_ptr<Feed> feed_;
};

}  // namespace mb::connection
