#include "daemon/core/explain/wait_cause.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "daemon/core/explain/obstruction.h"

namespace mb::core {
namespace {

std::string DescribeLack(const Waiter& waiter) {
  if (waiter.prospect == SpillProspect::kServed) return "memory had to be spilled to the host";
  if (waiter.prospect == SpillProspect::kHostFull) return "the host had no room to spill";
  std::optional<Obstruction> obstruction = FindObstruction(waiter);
  if (obstruction) HideFrom(PeerOf(*waiter.client_device->client), obstruction->who);
  const std::string name = obstruction ? BriefName(obstruction->who) : "another process";
  if (IsOutranked(waiter, obstruction)) return "it had a lower priority than " + name;
  if (waiter.prospect == SpillProspect::kOnItsTurn) return "it was the turn of " + name;
  if (obstruction && obstruction->kind >= Obstruction::kLent)
    return "the room was kept for " + name;

  Account& limit = *waiter.obstacle.limit;
  const bool under_max = limit.domain() != nullptr;
  const Bytes held = obstruction ? obstruction->who.bytes : Bytes();
  const Bytes unmanaged = under_max ? Bytes() : RootOf(limit).budget() - limit.max();
  if (unmanaged > std::max(held, limit.shared()) && unmanaged >= waiter.obstacle.shortfall) {
    return "the room was taken by unmanaged memory";
  }
  const auto taken = [&](Bytes size, const char* how, const std::string& by) {
    return absl::StrCat(FormatBytes(size), under_max ? " of a max" : "", " was ", how, " ", by);
  };
  if (limit.shared() > held) return taken(limit.shared(), "held by", "shared buffers");
  if (!obstruction)
    return under_max ? "a max had too little room" : "the device had too little room";
  return taken(held, obstruction->kind == Obstruction::kGuarantee ? "guaranteed to" : "held by",
               name);
}

}  // namespace

std::string DescribeWaitCause(const Waiter& waiter) {
  if (waiter.obstacle.held_for_peaks) return "the room was kept for other jobs' peaks";
  switch (waiter.obstacle.reason) {
    case FailureReason::kQueued:
      return "the room was kept for an earlier or more urgent request";
    case FailureReason::kFrozen:
      return "its domain was frozen";
    case FailureReason::kSuspended:
      return "it was suspended";
    case FailureReason::kDriver:
      return "the driver was out of memory";
    case FailureReason::kUnhealthy:
      return "the device was unhealthy";
    default:
      return DescribeLack(waiter);
  }
}

}  // namespace mb::core
