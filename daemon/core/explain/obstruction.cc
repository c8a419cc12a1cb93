#include "daemon/core/explain/obstruction.h"

#include "daemon/core/admission/job_binding.h"

namespace mb::core {
namespace {

bool LacksRoom(const Obstacle& obstacle) {
  return obstacle.reason == FailureReason::kNoRoom || obstacle.reason == FailureReason::kDeadlock;
}

bool IsWithinMin(const Account& account) { return account.inner_claims() <= account.min(); }

// Raises `largest` to the largest claim below `parent` of another job, or of a process outside any
// job. What lies within a configured domain's min is passed over, since its end would make no room.
void FindLargest(const Account& parent, const ClientDeviceState& requester,
                 const Account*& largest) {
  const bool in_own_job = parent.domain() != nullptr && parent.domain()->job;
  for (const Account* child : parent.children()) {
    if (child->claim() <= (largest == nullptr ? Bytes() : largest->claim())) continue;
    if (const ClientDeviceState* client_device = child->client_device()) {
      const bool own = in_own_job || client_device->client->process == requester.client->process;
      if (!own) largest = child;
      continue;
    }
    const bool has_requester = DomainStateOf(requester).account.IsWithin(*child);
    if (!has_requester && child->domain()->job) {
      largest = child;
    } else if (has_requester || !IsWithinMin(*child)) {
      FindLargest(*child, requester, largest);
    }
  }
}

}  // namespace

std::optional<Obstruction> FindObstruction(const Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  if (!LacksRoom(obstacle)) return std::nullopt;
  const Account* largest = nullptr;
  FindLargest(*obstacle.limit, *waiter.client_device, largest);
  if (const ClientDeviceState* owner = obstacle.kept_for) {
    const Client& client = *owner->client;
    const Account& account = owner->account;
    const Bytes working_set = account.held() + account.spilled() + account.lent();
    // A small working set is not to blame for a request that would not fit anyway.
    if (largest == nullptr || largest->claim() <= working_set || account.IsWithin(*largest) ||
        FindDeficit(*waiter.account, waiter.total).limit == nullptr) {
      return Obstruction{account.lent().zero() ? Obstruction::kNeeds : Obstruction::kLent,
                         client.domain->job ? HolderForJob(*client.domain, working_set)
                                            : HolderFor(client, working_set),
                         PriorityOf(*owner)};
    }
  }
  if (largest == nullptr) return std::nullopt;
  if (const ClientDeviceState* client_device = largest->client_device()) {
    return Obstruction{Obstruction::kHolds, HolderFor(*client_device->client, largest->held()),
                       PriorityOf(*client_device)};
  }
  return Obstruction{IsWithinMin(*largest) ? Obstruction::kGuarantee : Obstruction::kHolds,
                     HolderForJob(*largest->domain(), largest->claim()),
                     largest->domain()->settings.priority};
}

std::optional<Holder> FindAhead(const CoreState& state, const Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  if (const Waiter* blocker = obstacle.blocker) {
    return HolderFor(*blocker->client_device->client, blocker->total);
  }
  const ClientDeviceState& own = *waiter.client_device;
  if (obstacle.reason != FailureReason::kQueued || obstacle.held_for_peaks ||
      IsUnderWay(own.spill)) {
    return std::nullopt;
  }
  for (const ClientDeviceState* other : state.devices[own.device].spillers) {
    if (!RoomKeptBy(state, *other, own, waiter.rank()).size.zero()) {
      return HolderFor(*other->client, Bytes());
    }
  }
  return std::nullopt;
}

bool IsHeldForPeaks(const CoreState& state, const Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  // A min that has room for itself lacks it for the peaks of the jobs that would then be bound.
  return obstacle.held_for_peaks ||
         (waiter.binds != nullptr && LacksRoom(obstacle) && obstacle.kept_for == nullptr &&
          FindDeficitToBind(state, *waiter.binds, waiter.client_device->device).limit == nullptr);
}

bool DependsOnHolder(const Waiter& waiter) {
  return LacksRoom(waiter.obstacle) && waiter.prospect < SpillProspect::kOnItsTurn;
}

}  // namespace mb::core
