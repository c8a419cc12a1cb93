#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/memory/client.h"
#include "common/base/clock.h"
#include "common/events/event.h"

// The retry loop through which buffers, reservations and heaps ask the daemon for memory. After a
// refusal it frees idle memory and calls the application's failure callback, whose answer decides
// whether another attempt follows.
namespace mb::memory {

inline constexpr uint32_t kMaxAttempts = 8;

// The parameters of one try of a request.
struct Attempt {
  uint64_t request_id = 0;
  Instant queue_until;              // In the past if the attempt does not queue.
  Instant reconnect_by;             // Until when it waits for a daemon that is away.
  std::function<bool()> withdrawn;  // Ends that wait early.
  v1::Attempt wire;
};

// Why an attempt was refused, by the daemon or by a limit inside a heap.
struct AttemptRefusal {
  FailureInfo failure;
  std::string message;
  std::optional<FailureId> id;  // Absent if the limit was a member's or a scope's.
};

// Nothing if the attempt succeeded.
using AttemptOutcome = absl::StatusOr<std::optional<AttemptRefusal>>;

// A request for memory that RunAttempts can repeat.
class MemoryRequest {
 public:
  virtual ~MemoryRequest() = default;
  // Makes one attempt. If that uses up the attempt's request id on a grant and is still refused, it
  // gives `attempt` a new id.
  virtual AttemptOutcome Try(Attempt& attempt) = 0;
  // Tries to serve a refused request without the daemon, and returns whether that worked.
  virtual absl::StatusOr<bool> TryWithoutDaemon() { return false; }
};

// Tries `request` up to kMaxAttempts times within `wait`, as the failure callback directs. Call it
// with no lock held. A final refusal is ResourceExhausted. Its message, read as a C string, is the
// text for the user, and FailureOf finds its FailureInfo.
absl::Status RunAttempts(const Client& client, DeviceIndex device, Duration wait,
                         MemoryRequest& request);

std::optional<FailureInfo> FailureOf(const absl::Status& status);

// Sends an AllocateRequest or a ReserveRequest as `attempt`. Unless it is refused, `response` holds
// the grant.
template <typename Wire, typename Response>
AttemptOutcome SendAttempt(const Client& client, Wire request, const Attempt& attempt,
                           Response& response) {
  client.notice_handler().Recover();
  request.set_request_id(attempt.request_id);
  *request.mutable_attempt() = attempt.wire;
  const connection::RetryPolicy policy{.queued_until = attempt.queue_until,
                                       .reconnect_by = attempt.reconnect_by,
                                       .withdrawn = attempt.withdrawn};
  MB_ASSIGN_OR_RETURN(response, client.attachment()->RequestMemory<Response>(request, policy));
  if (!response.has_refusal()) return std::nullopt;
  const v1::Refusal& refusal = response.refusal();
  return AttemptRefusal{FromWire(refusal.failure()), refusal.message(),
                        FailureId{refusal.failure_id()}};
}

// A request for segments on `device`, of the backing that `purpose` calls for there.
v1::AllocateRequest AllocateOn(const Client& client, DeviceIndex device, SegmentPurpose purpose);

// SendAttempt for a request of segments. `granted` stays empty if the request had `only_if_room`
// and there was none.
AttemptOutcome SendAllocate(const Client& client, const v1::AllocateRequest& request,
                            const Attempt& attempt, v1::Grant& granted);

// Calls `open` to map or import `granted`, which is the answer to `request`. If the memory has gone
// because the daemon died, it repeats the request and opens the new grant. A grant that stays
// unopened is freed.
AttemptOutcome OpenGrant(const Client& client, const v1::AllocateRequest& request,
                         const Attempt& attempt, v1::Grant granted,
                         absl::FunctionRef<absl::Status(const v1::Grant&)> open);

// A request for one whole segment, which `open` maps.
struct SegmentRequest final : MemoryRequest {
  using Open = std::function<absl::Status(const v1::Segment&)>;

  SegmentRequest(const Client& owner, DeviceIndex device, SegmentPurpose purpose, Bytes size,
                 Open opener)
      : client(owner), wire(AllocateOn(owner, device, purpose)), open(std::move(opener)) {
    wire.set_size_bytes(size.count());
  }
  AttemptOutcome Try(Attempt& attempt) override;

  const Client& client;
  v1::AllocateRequest wire;
  Open open;
};

}  // namespace mb::memory
