#include "daemon/core/explain/wait_cause.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/job_name.h"
#include "daemon/core/explain/obstruction.h"

namespace mb::core {
namespace {

std::string NameFor(const Waiter& waiter, Holder holder) {
  HideFrom(PeerOf(*waiter.client_device->client), holder);
  return BriefName(holder);
}

// "at vision's max, " if the limit in the way is a max, and else nothing.
std::string AtMax(const Waiter& waiter) {
  const Domain* domain = DomainAtMax(waiter);
  if (domain == nullptr) return "";
  return absl::StrCat("at ", domain->job ? ShortJobName(domain->name) : domain->name, "'s max, ");
}

std::string DescribeLack(const Waiter& waiter) {
  const std::optional<Obstruction> obstruction = FindObstruction(waiter);
  const std::string name = obstruction ? NameFor(waiter, obstruction->who) : "another process";
  if (obstruction && obstruction->kind >= Obstruction::kLent)
    return "the room was kept for " + name;
  if (waiter.prospect == SpillProspect::kServed) return "memory had to be spilled to the host";
  if (waiter.prospect == SpillProspect::kHostFull) return "the host had no room to spill";
  if (IsOutranked(waiter, obstruction)) return "it had a lower priority than " + name;
  if (waiter.prospect == SpillProspect::kOnItsTurn) return "it was the turn of " + name;

  Account& limit = *waiter.obstacle.limit;
  const bool under_max = limit.domain() != nullptr;
  const Bytes held = obstruction ? obstruction->who.bytes : Bytes();
  const Bytes unmanaged = under_max ? Bytes() : RootOf(limit).budget() - limit.max();
  if (unmanaged > std::max(held, limit.shared()) && unmanaged >= waiter.obstacle.shortfall) {
    return "the room was taken by unmanaged memory";
  }
  if (limit.shared() > held) return FormatBytes(limit.shared()) + " was held by shared buffers";
  if (!obstruction)
    return under_max ? Describe(FailureReason::kNoRoom) : "the device had too little room";
  const bool guaranteed = obstruction->kind == Obstruction::kGuarantee;
  return absl::StrCat(FormatBytes(held), guaranteed ? " was guaranteed to " : " was held by ",
                      name);
}

std::string DescribeQueueing(const CoreState& state, const Waiter& waiter) {
  if (const std::optional<Holder> ahead = FindAhead(state, waiter)) {
    return (ahead->bytes.zero() ? "it was the turn of " : "it was queued behind ") +
           NameFor(waiter, *ahead);
  }
  return IsUnderWay(waiter.client_device->spill) ? "it was being spilled to the host"
                                                 : "it was the turn of another process";
}

}  // namespace

std::string DescribeWaitCause(const CoreState& state, const Waiter& waiter) {
  if (IsHeldForPeaks(state, waiter) && waiter.obstacle.blocker == nullptr) {
    return AtMax(waiter) + "the room was kept for other jobs' peaks";
  }
  switch (waiter.obstacle.reason) {
    case FailureReason::kQueued:
      return AtMax(waiter) + DescribeQueueing(state, waiter);
    case FailureReason::kFrozen:
    case FailureReason::kSuspended:
    case FailureReason::kDriver:
    case FailureReason::kUnhealthy:
      return Describe(waiter.obstacle.reason);
    default:
      return AtMax(waiter) + DescribeLack(waiter);
  }
}

}  // namespace mb::core
