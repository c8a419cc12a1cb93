#include "client/memory/attempts.h"

#include <utility>

#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::memory {
namespace {

// How often one grant is tried while the descriptor socket keeps failing.
constexpr int kOpenings = 3;

// The FailureInfo follows the text, after a NUL. It cannot be a payload of the Status, because
// payloads need a part of Abseil that the library leaves out (see cmake/SelfContained.cmake).
absl::Status ToStatus(const AttemptRefusal& refusal) {
  return absl::ResourceExhaustedError(Printable(refusal.message) + '\0' +
                                      ToWire(refusal.failure).SerializeAsString());
}

class AttemptLoop {
 public:
  AttemptLoop(const Client& client, DeviceIndex device, Duration wait, MemoryRequest& request)
      : client_(client),
        callbacks_(client.notice_handler().failure_callback()),
        device_(device),
        has_wait_(wait > Duration()),
        deadline_(After(SystemClock().Now(), wait)),
        request_(request) {}

  absl::Status Run() {
    for (uint32_t number = 1;; ++number) {
      const bool last = number == kMaxAttempts;
      Prepare(number);
      MB_ASSIGN_OR_RETURN(const std::optional<AttemptRefusal> refusal, request_.Try(attempt_));
      if (!refusal) return absl::OkStatus();
      queues_ = attempt_.queue_until == deadline_;  // The request may have chosen not to.

      const bool collected = client_.idle_memory().Collect();
      const uint64_t freed = client_.idle_memory().freed(device_);
      const absl::StatusOr<bool> served = request_.TryWithoutDaemon();
      // A heap that cannot serve the request waits for its idle segments and returns them.
      const bool gave_back = collected || client_.idle_memory().freed(device_) != freed;
      const bool settled = !served.ok() || *served;
      const bool worth_retrying = gave_back && !last && RoomWouldHelp(*refusal);
      // Never twice running, or a steady flow of frees would use up the callback's attempts.
      skipped_callback_ = worth_retrying && !skipped_callback_;
      if (settled || skipped_callback_) {
        if (refusal->id && callback_) Report(*refusal, std::nullopt);
        if (settled) return served.status();
        continue;
      }

      const std::optional<FailureAction> action = AskCallback(*refusal);
      if (last || !(ShouldRetry(*refusal, action) || worth_retrying)) return ToStatus(*refusal);
    }
  }

 private:
  static bool RoomWouldHelp(const AttemptRefusal& refusal) {
    const FailureReason reason = refusal.failure.reason;
    return reason != FailureReason::kNeverFits && reason != FailureReason::kFrozen &&
           reason != FailureReason::kUnhealthy;
  }

  // The callback comes before the queue, so that an engine spills at once.
  void Prepare(uint32_t number) {
    callback_ = callbacks_.ForThisThread();
    queues_ = !callback_ || callback_->latched || declined_ || number == kMaxAttempts;
    attempt_.queue_until = queues_ ? deadline_ : Instant();
    attempt_.reconnect_by = has_wait_ ? deadline_ : connection::RetryPolicy::Default().reconnect_by;
    attempt_.wire.set_has_callback(callback_ != nullptr);
    attempt_.wire.set_callback_attempt(number);
    attempt_.wire.set_trim_retry_count(trims_);
  }

  std::optional<FailureAction> AskCallback(const AttemptRefusal& refusal) {
    // The callback may have been removed or replaced while the attempt waited.
    const bool awaited = callback_ != nullptr || !refusal.id;
    if (awaited) callback_ = callbacks_.ForThisThread();
    std::optional<FailureAction> action;
    if (callback_) action = callbacks_.Ask(*callback_, refusal.failure);
    if (awaited) Report(refusal, action);
    return action;
  }

  // Acts on the callback's answer, and returns whether another attempt follows.
  bool ShouldRetry(const AttemptRefusal& refusal, std::optional<FailureAction> action) {
    if (action == FailureAction::kRetry) return true;
    if (action == FailureAction::kTrimAndRetry) {
      ++trims_;
      client_.idle_memory().GiveAll(device_);
      return true;
    }
    declined_ = true;
    // Only the daemon has a queue.
    return !queues_ && refusal.id && refusal.failure.reason != FailureReason::kNeverFits &&
           SystemClock().Now() < deadline_;
  }

  // A record that cannot be delivered must not hide the refusal itself.
  void Report(const AttemptRefusal& refusal, std::optional<FailureAction> action) const {
    v1::ReportFailureRequest report;
    if (refusal.id) {
      report.set_failure_id(Raw(*refusal.id));
    } else {
      *report.mutable_failure() = ToWire(refusal.failure);
    }
    if (action) {
      report.set_action(static_cast<v1::FailureAction>(*action));
      report.set_callback_generation(callback_->generation);
    }
    client_.attachment()
        ->Call<v1::ReportFailureResponse>(report, connection::RetryPolicy::Brief())
        .IgnoreError();
  }

  const Client& client_;
  const connection::FailureCallback& callbacks_;
  const DeviceIndex device_;
  const bool has_wait_;
  const Instant deadline_;
  MemoryRequest& request_;

  Attempt attempt_{.request_id = connection::NewRequestId()};
  std::shared_ptr<connection::FailureCallback::Installation> callback_;
  uint32_t trims_ = 0;
  bool declined_ = false;
  bool skipped_callback_ = false;  // The latest refusal did not reach the callback.
  bool queues_ = false;
};

}  // namespace

absl::Status RunAttempts(const Client& client, DeviceIndex device, Duration wait,
                         MemoryRequest& request) {
  return AttemptLoop(client, device, wait, request).Run();
}

std::optional<FailureInfo> FailureOf(const absl::Status& status) {
  const std::string message(status.message());
  const size_t end_of_text = message.find('\0');
  v1::FailureInfo wire;
  if (!absl::IsResourceExhausted(status) || end_of_text == std::string::npos ||
      !wire.ParseFromString(message.substr(end_of_text + 1))) {
    return std::nullopt;
  }
  return FromWire(wire);
}

v1::AllocateRequest AllocateOn(const Client& client, DeviceIndex device, SegmentPurpose purpose) {
  v1::AllocateRequest request;
  request.set_device(client.devices().info(device).uuid());
  request.set_backing(static_cast<v1::Backing>(client.devices().backing(device, purpose)));
  return request;
}

AttemptOutcome SendAllocate(const Client& client, const v1::AllocateRequest& request,
                            const Attempt& attempt, v1::Grant& granted) {
  v1::AllocateResponse response;
  AttemptOutcome outcome = SendAttempt(client, request, attempt, response);
  if (!outcome.ok() || outcome->has_value()) return outcome;
  if (response.grant().segments().empty() && !request.only_if_room()) {
    return absl::InternalError("the daemon's answer is neither a grant nor a refusal");
  }
  granted = std::move(*response.mutable_grant());
  return std::nullopt;
}

AttemptOutcome OpenGrant(const Client& client, const v1::AllocateRequest& request,
                         const Attempt& attempt, v1::Grant granted,
                         absl::FunctionRef<absl::Status(const v1::Grant&)> open) {
  for (int tries = 1;; ++tries) {
    const absl::Status opened = open(granted);
    if (opened.ok()) return std::nullopt;
    // No error of the driver's says that the owner has died, so only the daemon can tell.
    v1::Grant again;
    AttemptOutcome outcome = opened;
    if (!absl::IsDeadlineExceeded(opened) || SystemClock().Now() < attempt.reconnect_by) {
      outcome = SendAllocate(client, request, attempt, again);
    }
    if (!again.segments().empty()) {
      const bool same =
          again.run_id() == granted.run_id() && again.segments(0).id() == granted.segments(0).id();
      granted = std::move(again);
      if (!same) tries = 0;
      if (!same || (connection::ReplyLost(opened) && tries < kOpenings)) continue;
      outcome = opened;
    }
    // Not into the pool, in case a segment itself is at fault.
    v1::FreeRequest unopened;
    for (const v1::Segment& segment : granted.segments()) unopened.add_ids(segment.id());
    client.attachment()->Free(unopened).IgnoreError();
    return outcome;
  }
}

AttemptOutcome SegmentRequest::Try(Attempt& attempt) {
  const auto open_one = [&](const v1::Grant& granted) {
    if (granted.segments_size() == 1) return open(granted.segments(0));
    return absl::InternalError("the daemon's answer is neither one segment nor a refusal");
  };
  v1::Grant grant;
  AttemptOutcome outcome = SendAllocate(client, wire, attempt, grant);
  if (!grant.segments().empty()) outcome = OpenGrant(client, wire, attempt, grant, open_one);
  if (wire.resolve_id() == 0 || !absl::IsNotFound(outcome.status())) return outcome;
  // The daemon has forgotten the lazy segment, so a new one takes its place.
  wire.set_resolve_id(0);
  return Try(attempt);
}

}  // namespace mb::memory
