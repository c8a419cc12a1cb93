#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/memory/client.h"

namespace mb::memory {

// How long a request may queue.
struct QueueWait {
  Duration time{};
  bool is_default = false;  // See Attempt.default_wait in broker.proto.
};

// Room at the daemon for memory that the application gets from the driver itself. MakeEmpty or the
// first Grow makes the reservation, and Release ends it. If a restarted daemon has forgotten it, it
// is made again under a new id, and with its size if there is room.
// Threads: any, between its making and Release.
class Reservation {
 public:
  Reservation(std::shared_ptr<Client> client, DeviceIndex device);

  absl::Status MakeEmpty();
  // ReserveRequest in broker.proto explains the fields.
  struct Growth {
    Bytes by;
    QueueWait wait;
    Bytes preferred;
    std::optional<Bytes> slack;  // If absent, the declared figure stays.
    bool driver_refused = false;
    std::optional<Bytes> restore_least;
    bool movable = false;
    std::optional<Bytes> lent;
  };
  // Returns how much was added.
  absl::StatusOr<Bytes> Grow(const Growth& growth);
  absl::Status Shrink(Bytes by, std::optional<Bytes> slack = std::nullopt,
                      std::optional<Bytes> lent = std::nullopt);
  absl::Status Release();

  ChargeId id() const;
  Bytes size() const;

 private:
  struct State;

  const std::shared_ptr<State> state_;
};

// For jobs whose guarantee counts on a device only from their first use of it (`bind_on_use`).
// Starts the guarantees of the jobs over `client` on `device`, and waits until they fit.
absl::Status BindDevice(const Client& client, DeviceIndex device, QueueWait wait);

// For a process whose CUDA context the driver has had no room for. Has the daemon reclaim memory,
// and returns when the driver is worth trying again.
absl::Status AwaitRoomForContext(const Client& client, DeviceIndex device, QueueWait wait);

// For a process that is about to make its context. Returns when that would take no room that is
// kept for others.
absl::Status AdmitContext(const Client& client, DeviceIndex device, QueueWait wait);

}  // namespace mb::memory
