#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/memory/client.h"

namespace mb::memory {

// A charge without memory. MakeEmpty or the first Grow makes it, and Release ends it. If a daemon
// has forgotten it, it is made again under a new id, and with its size if there is room.
// Threads: any, between those two.
class Reservation {
 public:
  Reservation(std::shared_ptr<Client> client, DeviceIndex device);

  absl::Status MakeEmpty();
  // Returns how much was added. An absent `slack` leaves the declared one as it is.
  absl::StatusOr<Bytes> Grow(Bytes by, Duration wait, Bytes preferred = Bytes(),
                             std::optional<Bytes> slack = std::nullopt,
                             bool driver_refused = false);
  absl::Status Shrink(Bytes by, std::optional<Bytes> slack = std::nullopt);
  absl::Status Release();

  ChargeId id() const;
  Bytes size() const;

 private:
  struct Books;

  const std::shared_ptr<Books> books_;
};

// Waits for the min of the jobs over `client` that bind on use.
absl::Status BindDevice(const Client& client, DeviceIndex device, Duration wait);

}  // namespace mb::memory
