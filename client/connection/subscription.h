#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/connection/attachment.h"
#include "common/events/event.h"

namespace mb::connection {

// The failure records of the clients that this user may see. It reads one message ahead, so the
// daemon counts what a slow subscriber loses, and goes on after a restart. Thread-safe.
class Subscription {
 public:
  struct Delivery {
    std::optional<Event> event;  // Absent if none came in time.
    uint64_t lost = 0;
  };

  static absl::StatusOr<std::unique_ptr<Subscription>> Open(
      const std::shared_ptr<Attachment>& attachment);
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;
  ~Subscription() { Cancel(); }

  // An error once it has been cancelled, or the daemon has refused it and its records have been
  // taken.
  absl::StatusOr<Delivery> Next(Duration wait);
  void Cancel();

 private:
  class Feed;

  explicit Subscription(std::shared_ptr<Feed> feed) : feed_(std::move(feed)) {}

  const std::shared_ptr<Feed> feed_;
};

}  // namespace mb::connection
