#include "client/memory/source.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "client/memory/attempts.h"
#include "client/memory/lookout.h"
#include "common/status_macros.h"

namespace mb::memory {
namespace {

// How often a queued request looks into its heap: seldom enough to let an ordinary growth finish,
// and less often each time that the room it saw turns out not to serve.
constexpr Duration kFirstPause = std::chrono::milliseconds(10);
constexpr Duration kLongestPause = std::chrono::milliseconds(640);

class DemandRequest final : public Request {
 public:
  DemandRequest(const Client& client, DeviceIndex device, Mapper& mapper, heap::Demand& demand)
      : client_(client), device_(device), mapper_(mapper), demand_(demand) {}

  Outcome Try(Attempt& attempt) override {
    while (true) {
      MB_ASSIGN_OR_RETURN(const heap::Try result, demand_.Place(/*refused=*/false));
      const auto* growth = std::get_if<heap::Growth>(&result);
      if (growth == nullptr) return Conclude(result, attempt);
      if (growth->has_fallback && !DaemonHasRoom(growth->needed)) {
        // Asking would press other clients and record a failure, for a request that is then served.
        MB_ASSIGN_OR_RETURN(const bool rescued, Rescue());
        if (rescued) return std::nullopt;
      } else if (growth->has_fallback && !std::exchange(skipped_queue_, true)) {
        attempt.queue_until = {};  // Only once, in case the fallback turns out not to serve.
      }
      if (std::optional<Outcome> outcome = Grow(*growth, attempt)) return *std::move(outcome);
      MB_ASSIGN_OR_RETURN(const bool rescued, Rescue());
      if (rescued) return std::nullopt;
      pause_ = std::min(pause_ * 2, kLongestPause);
    }
  }

  absl::StatusOr<bool> Rescue() override {
    MB_ASSIGN_OR_RETURN(const heap::Try result, demand_.Place(/*refused=*/true));
    return std::holds_alternative<heap::Placed>(result);
  }

 private:
  bool DaemonHasRoom(Bytes needed) const {
    v1::GetUsageRequest request;
    request.set_device(client_.devices().info(device_).uuid());
    const auto usage = client_.attachment()->Call<v1::GetUsageResponse>(request);
    return usage.ok() && Bytes(usage->free_bytes()) >= needed;
  }

  // Nothing if the request was withdrawn from the daemon's queue, because frees made room in the
  // heap meanwhile. The daemon cannot see those.
  std::optional<Outcome> Grow(const heap::Growth& growth, Attempt& attempt) {
    std::optional<Lookout> lookout;
    if (attempt.queue_until > After(SystemClock().Now(), pause_)) {
      lookout.emplace(pause_, [this, id = attempt.request_id] {
        if (!demand_.HasFallback()) return false;
        v1::FreeRequest undo;
        undo.set_undo_request_id(id);
        client_.attachment()->GiveBack<v1::FreeResponse>(undo).IgnoreError();
        return true;
      });
    }
    v1::Segment granted;
    Outcome outcome = SendAllocate(client_, Wire(growth), attempt, granted);
    const bool withdrawn = lookout && lookout->Stop();
    if (withdrawn) attempt.request_id = connection::NewRequestId();
    if (outcome.ok() && outcome->has_value()) return outcome;
    // A grant that crossed the withdrawal has been undone by it.
    if (withdrawn && !absl::IsCancelled(outcome.status())) return std::nullopt;
    if (!outcome.ok()) return outcome;
    attempt.request_id = connection::NewRequestId();
    const absl::StatusOr<heap::Segment> segment = client_.Map(mapper_, granted);
    return segment.ok() ? Conclude(demand_.Adopt(*segment), attempt) : Outcome(segment.status());
  }

  Outcome Conclude(const heap::Try& result, const Attempt& attempt) const {
    const auto* refusal = std::get_if<heap::LimitRefusal>(&result);
    if (refusal == nullptr) return std::nullopt;
    return Refusal{Describe(*refusal, attempt), refusal->message};
  }

  v1::AllocateRequest Wire(const heap::Growth& growth) const {
    v1::AllocateRequest request = AllocateOn(client_, device_);
    // The daemon rounds up by itself, and its record then shows what the application asked for.
    const bool rounds_alike =
        RoundUp(growth.requested, kSegmentUnit) == RoundUp(growth.needed, kSegmentUnit);
    request.set_size_bytes((rounds_alike ? growth.requested : growth.needed).count());
    request.set_preferred_bytes(growth.preferred.count());
    return request;
  }

  FailureInfo Describe(const heap::LimitRefusal& refusal, const Attempt& attempt) const {
    const v1::AttachResponse& facts = client_.attachment()->facts();
    const auto kind = static_cast<DomainKind>(facts.kind());
    return {
        .device = device_,
        .source = SourceOf(kind),
        .reason = FailureReason::kMemberLimit,
        .requested = refusal.requested,
        .callback_attempt = attempt.wire.callback_attempt(),
        .trim_retry_count = attempt.wire.trim_retry_count(),
        .allocation_domain = AllocationDomain{kind, DomainId{facts.domain_id()}, facts.generation(),
                                              refusal.member_id, facts.domain()},
        .pool_usage = refusal.usage,
        .limit = refusal.limit,
        .shortfall = refusal.shortfall};
  }

  const Client& client_;
  const DeviceIndex device_;
  Mapper& mapper_;
  heap::Demand& demand_;
  bool skipped_queue_ = false;
  Duration pause_ = kFirstPause;
};

class Source final : public heap::SegmentSource {
 public:
  Source(std::shared_ptr<Client> client, DeviceIndex device, Mapper& mapper)
      : client_(std::move(client)), device_(device), mapper_(mapper) {}

  absl::Status Serve(heap::Demand& demand, Duration wait) override {
    DemandRequest request(*client_, device_, mapper_, demand);
    return RunAttempts(*client_, device_, wait, request);
  }

  absl::Status Release(std::vector<heap::Segment> segments) override {
    return client_->Release(device_, segments, /*finished=*/true);
  }

 private:
  const std::shared_ptr<Client> client_;
  const DeviceIndex device_;
  Mapper& mapper_;
};

}  // namespace

std::shared_ptr<heap::SegmentSource> MakeSource(std::shared_ptr<Client> client, DeviceIndex device,
                                                Mapper& mapper) {
  return std::make_shared<Source>(std::move(client), device, mapper);
}

}  // namespace mb::memory
