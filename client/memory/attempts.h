#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/memory/client.h"
#include "common/base/clock.h"
#include "common/events/event.h"

// The one loop behind buffers, reservations and heaps.
namespace mb::memory {

inline constexpr uint32_t kMaxAttempts = 8;

struct Attempt {
  uint64_t request_id = 0;
  Instant queue_until;              // In the past if the attempt does not queue.
  Instant return_by;                // Until when it waits for a daemon that is away.
  std::function<bool()> withdrawn;  // Ends that wait early.
  v1::Attempt wire;
};

struct Refusal {
  FailureInfo failure;
  std::string message;
  std::optional<FailureId> id;  // Absent if the limit was a member's or a scope's.
};

// Nothing if the attempt succeeded.
using Outcome = absl::StatusOr<std::optional<Refusal>>;

// What is asked for.
class Request {
 public:
  virtual ~Request() = default;
  // Gives `attempt` a new request id if it has used that one up and is still refused.
  virtual Outcome Try(Attempt& attempt) = 0;
  // Tries to serve a refused request without the daemon, and returns whether that worked.
  virtual absl::StatusOr<bool> Rescue() { return false; }
};

// Tries `request` up to kMaxAttempts times within `wait`, as the failure callback directs. Call it
// with no lock held. A final refusal is ResourceExhausted, and carries its FailureInfo.
absl::Status RunAttempts(const Client& client, DeviceIndex device, Duration wait, Request& request);

std::optional<FailureInfo> FailureOf(const absl::Status& status);

// Sends an AllocateRequest or a ReserveRequest as `attempt`. Unless it is refused, `response` holds
// the grant.
template <typename Wire, typename Response>
Outcome Send(const Client& client, Wire request, const Attempt& attempt, Response& response) {
  client.listener().Recover();
  request.set_request_id(attempt.request_id);
  *request.mutable_attempt() = attempt.wire;
  const connection::Patience patience{.queued_until = attempt.queue_until,
                                      .return_by = attempt.return_by,
                                      .withdrawn = attempt.withdrawn};
  MB_ASSIGN_OR_RETURN(response, client.attachment()->Charge<Response>(request, patience));
  if (!response.has_refusal()) return std::nullopt;
  const v1::Refusal& refusal = response.refusal();
  return Refusal{FromWire(refusal.failure()), refusal.message(), FailureId{refusal.failure_id()}};
}

// A request for segments on `device`, of the backing that `purpose` calls for there.
v1::AllocateRequest AllocateOn(const Client& client, DeviceIndex device, Purpose purpose);

// Send for a request of segments. `granted` has none if the request was only wanted if
// there was room, and there was not.
Outcome SendAllocate(const Client& client, const v1::AllocateRequest& request,
                     const Attempt& attempt, v1::Grant& granted);

// Has `open` map or import what `request` was `granted` as `attempt`. If its memory has gone with
// the daemon, it repeats the request and opens the new grant. One that stays unopened is freed.
Outcome OpenGrant(const Client& client, const v1::AllocateRequest& request, const Attempt& attempt,
                  v1::Grant granted, absl::FunctionRef<absl::Status(const v1::Grant&)> open);

// One whole segment, which `open` maps.
struct SegmentRequest final : Request {
  using Open = std::function<absl::Status(const v1::Segment&)>;

  SegmentRequest(const Client& owner, DeviceIndex device, Purpose purpose, Bytes size, Open opener)
      : client(owner), wire(AllocateOn(owner, device, purpose)), open(std::move(opener)) {
    wire.set_size_bytes(size.count());
  }
  Outcome Try(Attempt& attempt) override;

  const Client& client;
  v1::AllocateRequest wire;
  Open open;
};

}  // namespace mb::memory
