#include "daemon/core/admission/obstacle_finder.h"

#include <algorithm>

#include "daemon/core/admission/job_binding.h"
#include "daemon/core/model/domain_rules.h"
#include "daemon/core/model/spill_rules.h"

namespace mb::core {
namespace {

// The room that a process is making is meant for others, even if its own request is ahead of
// theirs.
bool FindOwnSpill(Waiter& waiter) {
  if (!IsUnderWay(waiter.client_device->spill) || waiter.forced) return false;
  waiter.obstacle = {FailureReason::kQueued, false, &RootOf(*waiter.domain)};
  return true;
}

bool FindFreeze(Waiter& waiter) {
  if (waiter.suspended) [[unlikely]] {
    waiter.obstacle = {FailureReason::kSuspended, false, waiter.domain};
    return true;
  }
  if (!waiter.domain->frozen()) return false;
  Account* frozen = waiter.domain;
  while (!frozen->domain()->frozen) frozen = frozen->parent();
  waiter.obstacle = {FailureReason::kFrozen, false, frozen};
  return true;
}

// Whether `size` would not fit for the waiter even if every holder freed everything. Quarantined
// memory never comes back.
bool IsHopeless(const Waiter& waiter, const Device& device, Bytes size) {
  return FindLackIfAlone(*waiter.domain, size, device.account.max() - device.quarantined).limit !=
         nullptr;
}

// Of several limits that are short, reclaim must work on the one where room comes last.
LimitDeficit HardestDeficit(const Waiter& waiter, LimitDeficit innermost) {
  if (waiter.harder_limit == nullptr || innermost.limit == nullptr) return innermost;
  const LimitDeficit harder = FindDeficit(*waiter.domain, WithSpilled(waiter), waiter.harder_limit);
  return harder.limit != nullptr ? harder : innermost;
}

// A running program gives its memory back by going on, so holding it back would drain nothing.
bool PassesDrains(const Waiter& waiter) {
  return waiter.request.kind == ChargeKind::kReservation && waiter.binds == nullptr &&
         !SizeOf(*waiter.client_device).zero();
}

}  // namespace

ObstacleFinder::ObstacleFinder(CoreState& state, const SpillTracker& spills,
                               const Contention& contention)
    : state_(state),
      spills_(spills),
      contention_(contention),
      working_sets_(state, spills),
      bankers_check_(state.ledger),
      precedence_(state) {}

bool ObstacleFinder::Find(Waiter& waiter, Instant& wake) {
  const Device& device = state_.devices[waiter.client_device->device];
  // A client's account has no limit of its own, so its domain's is the first that counts.
  Account& account = *waiter.domain;
  if (!device.unhealthy.empty()) [[unlikely]] {
    waiter.obstacle = {FailureReason::kUnhealthy, false, &RootOf(account)};
    return true;
  }
  if (waiter.binds != nullptr) [[unlikely]] {
    return FindForBinding(waiter, device, wake);
  }
  if (waiter.restores) [[unlikely]] {
    return FindForRestore(waiter, device, wake);
  }
  if (std::exchange(waiter.limits_checked, limits_version_) != limits_version_ &&
      FindNeverFits(waiter, device)) {
    return true;
  }
  if (FindFreeze(waiter)) return true;
  const auto is_obstructed = [&](LimitDeficit deficit) {
    return FindLack(waiter, device, deficit, wake) || FindDriverRefusal(waiter, device, wake) ||
           FindEarlierClaim(waiter, device, wake) || FindBurstsAhead(waiter, wake);
  };
  if (device.spillers.empty()) return is_obstructed(FindDeficit(account, waiter.total));

  if (FindOwnSpill(waiter)) return true;
  if (const LimitDeficit deficit = FindDeficitWithSpilled(account, waiter.total);
      deficit.limit != nullptr) {
    waiter.obstacle = {FailureReason::kNoRoom, false, deficit.limit, deficit.shortfall};
    return true;
  }
  // More memory is of no use to a process whose own cannot come back. But it may have it while room
  // for that is being made. If it must wait all the same, its obstacle is the one that made it
  // kServed, or else the next pass would find that it is not, and so on without end.
  const Bytes spilled = waiter.client_device->account.spilled();
  // Growth into the room that an exchange has freed would leave none for the next exchange.
  const Bytes growth = waiter.total + spills_.ExchangeRoomInUse();
  if (waiter.prospect == SpillProspect::kServed && !spilled.zero() &&
      !IsHopeless(waiter, device, SizeOf(*waiter.client_device) + waiter.total) &&
      !is_obstructed(FindDeficit(account, growth))) {
    return false;
  }
  return is_obstructed(FindDeficit(account, std::max(growth, waiter.total + spilled)));
}

bool ObstacleFinder::FindNeverFits(Waiter& waiter, const Device& device) const {
  const Bytes size = waiter.total + (waiter.binds != nullptr ? waiter.account->claim() : Bytes());
  const LimitDeficit deficit = FindLastingDeficit(*waiter.domain, size, device.spec.budget);
  if (deficit.limit == nullptr) return false;
  waiter.obstacle = {FailureReason::kNeverFits, false, deficit.limit, deficit.shortfall};
  return true;
}

bool ObstacleFinder::FindForBinding(Waiter& waiter, const Device& device, Instant& wake) {
  const DeviceIndex index = waiter.client_device->device;
  waiter.total = SizeToBind(state_, *waiter.binds, index);
  if (waiter.total.zero()) return false;
  if (waiter.suspended) return FindFreeze(waiter);
  if (std::exchange(waiter.limits_checked, limits_version_) != limits_version_ &&
      FindNeverFits(waiter, device)) {
    return true;
  }
  if (const LimitDeficit deficit = working_sets_.FindDeficitOfPeaks(waiter);
      deficit.limit != nullptr) {
    waiter.obstacle = {FailureReason::kNoRoom, false, deficit.limit, deficit.shortfall, true};
    return true;
  }
  return FindLack(waiter, device, FindDeficitToBind(state_, *waiter.binds, index), wake) ||
         FindDriverRefusal(waiter, device, wake) || FindEarlierClaim(waiter, device, wake) ||
         FindBurstsAhead(waiter, wake);
}

bool ObstacleFinder::FindForRestore(Waiter& waiter, const Device& device, Instant& wake) {
  if (FindFreeze(waiter) || FindOwnSpill(waiter)) return true;
  Account& account = *waiter.domain;
  const Bytes least = std::max(*waiter.request.restore_least, Bytes(1));
  // Whatever is more than its own memory is subject to every rule, so the client asks for it anew.
  const Bytes spilled = waiter.account->spilled();
  waiter.total = waiter.request.size = std::min(waiter.request.size, std::max(least, spilled));
  // No request gets past a job's max by calling itself a restore.
  if (const LimitDeficit deficit = FindDeficitWithSpilled(account, waiter.total - spilled);
      deficit.limit != nullptr && waiter.total > spilled) {
    waiter.obstacle = {FailureReason::kNoRoom, false, deficit.limit, deficit.shortfall};
    return true;
  }
  Bytes granted = waiter.total;
  // More may have been spilled since it asked, and it cannot go on without all of that.
  const Bytes whole = WithSpilled(waiter);
  if (const LimitDeficit deficit = HardestDeficit(waiter, FindDeficit(account, whole));
      deficit.limit != nullptr) {
    // A part comes in while the spills that will cover the rest are under way.
    const Bytes room =
        RoundDown(RoomAt(account) - KeptForSwitches(waiter, device, wake), kSegmentUnit);
    granted = std::min(granted, room);
    const Bytes coming = spills_.Coming(waiter.client_device->device, *deficit.limit);
    if (granted < least || (coming < whole - room && !waiter.in_steps) ||
        contention_.FindBlocker(waiter, Contention::kServed) ||
        FindDriverRefusal(waiter, device, wake)) {
      waiter.obstacle = {FailureReason::kNoRoom, false, deficit.limit, deficit.shortfall,
                         IsHopeless(waiter, device, waiter.total)};
      return true;
    }
  } else if (FindEarlierClaim(waiter, device, wake)) {
    return true;
  }
  if (FindDriverRefusal(waiter, device, wake)) return true;
  waiter.total = granted;
  return false;
}

// The waiter lacks room if there is a `deficit`, and also if the room is part of a working set.
inline bool ObstacleFinder::FindLack(Waiter& waiter, const Device& device, LimitDeficit deficit,
                                     Instant& wake) {
  deficit = HardestDeficit(waiter, deficit);
  std::optional<Threat> threat;
  if (WorkingSets::AnyOn(device)) threat = working_sets_.FindThreat(waiter, waiter.total, wake);
  if (deficit.limit == nullptr) {
    if (!threat) return false;
    deficit = threat->deficit;
  }
  const bool hopeless = (waiter.binds != nullptr ||
                         waiter.total + deficit.limit->child_guarantees() + device.quarantined >
                             deficit.limit->max()) &&
                        IsHopeless(waiter, device, waiter.total);
  waiter.obstacle = {FailureReason::kNoRoom, false, deficit.limit, deficit.shortfall, hopeless};
  if (threat && !hopeless && waiter.domain->IsWithin(*threat->deficit.limit)) {
    waiter.obstacle = {.limit = threat->deficit.limit,
                       .shortfall = threat->deficit.shortfall,
                       .hopeless = threat->certain,
                       .kept_for = threat->owner};
  }
  waiter.held_back = !device.spillers.empty() && !PassesDrains(waiter) &&
                     waiter.deadlocked_since == kNever &&
                     contention_.FindBlocker(waiter, Contention::kDraining) &&
                     !contention_.FindBlocker(waiter, Contention::kServed);
  return true;
}

bool ObstacleFinder::FindDriverRefusal(Waiter& waiter, const Device& device, Instant& wake) const {
  const std::optional<DriverRefusal>& refusal = waiter.driver_refusal;
  if (!refusal || refusal->driver_frees != device.driver_frees || state_.now >= refusal->retry_at) {
    return false;
  }
  waiter.obstacle = {FailureReason::kDriver, false, &RootOf(*waiter.account), waiter.total};
  wake = std::min(wake, refusal->retry_at);
  return true;
}

bool ObstacleFinder::FindEarlierClaim(Waiter& waiter, const Device& device, Instant& wake) {
  if (waiter.forced) return false;
  std::optional<Obstacle> behind = contention_.FindBlocker(waiter, Contention::kServed);
  if (!behind && !device.spillers.empty()) {
    const Bytes kept = KeptForSwitches(waiter, device, wake);
    if (!kept.zero() && waiter.total > RoomAt(*waiter.domain) - kept &&
        waiter.total > waiter.domain->min() - waiter.domain->inner_claims()) {
      behind = {FailureReason::kQueued, false, &RootOf(*waiter.domain)};
    }
  }
  if (!behind) behind = FindTurnAhead(waiter);
  if (!behind && !PassesDrains(waiter)) {
    behind = contention_.FindBlocker(waiter, Contention::kDraining);
    const bool expired = waiter.deadline <= state_.now && !waiter.request.only_if_room;
    if (!behind || (expired && (behind->held_for_peaks || waiter.request.default_wait)) ||
        (ContinuesBurst(*waiter.account, waiter.total) &&
         bankers_check_.CanFinish(*waiter.account, waiter.total))) {
      return false;
    }
  }
  if (behind) waiter.obstacle = *behind;
  return behind.has_value();
}

// A spilled process that passed the next one in turn would soon have to move out for it again.
std::optional<Obstacle> ObstacleFinder::FindTurnAhead(const Waiter& waiter) const {
  if (waiter.client_device->account.spilled().zero() || waiter.deadline <= state_.now) return {};
  std::optional<Obstacle> behind = contention_.FindBlocker(waiter, Contention::kDue);
  if (behind && IsWorthRestoring(state_, WithSpilled(waiter), behind->blocker->due)) return {};
  return behind;
}

Bytes ObstacleFinder::KeptForSwitches(const Waiter& waiter, const Device& device,
                                      Instant& wake) const {
  Bytes kept;
  if (!MayMeetKeptRoom(state_, *waiter.client_device)) return kept;
  for (const ClientDeviceState* other : device.spillers) {
    const KeptRoom room = RoomKeptBy(state_, *other, *waiter.client_device, waiter.rank());
    wake = std::min(wake, room.until);
    kept += room.size;
  }
  return kept;
}

// A peak is only a forecast, so it delays a request and never fails it.
bool ObstacleFinder::FindBurstsAhead(Waiter& waiter, Instant& wake) {
  Account& account = *waiter.account;
  if (waiter.forced || (waiter.deadline <= state_.now && !waiter.request.only_if_room)) {
    return false;
  }
  // A wrong guess is worst for one that cannot be spilled, but only one that has declared a peak
  // has agreed to wait for others.
  const Timing& timing = state_.settings.timing;
  const Bytes total = state_.devices[waiter.client_device->device].spec.total;
  const bool patient = waiter.binds != nullptr
                           ? !waiter.binds->peak_to_bind.Resolve(total).zero()
                           : !waiter.movable && IsWithinDeclaredPeak(account, waiter.total);
  // Room that a spill has made for it is not left unused, unless that could end in a deadlock.
  if (waiter.served_for && !patient) return false;
  const auto held_until = [&](const UnsafeVerdict& verdict) {
    return patient ? After(verdict.last_change, timing.stall)
                   : std::min(After(verdict.last_change, timing.patience),
                              After(waiter.place, timing.stall));
  };
  std::optional<UnsafeVerdict>& verdict = waiter.verdict;
  if (!verdict || !bankers_check_.StillHolds(*verdict, account, waiter.total) ||
      held_until(*verdict) <= state_.now) {
    verdict = bankers_check_.Test(account, waiter.total);
  }
  if (verdict && held_until(*verdict) > state_.now) {
    wake = std::min(wake, held_until(*verdict));
    // The lack may be on another device, whose queue this one cannot speak for.
    Account* limit = account.IsWithin(*verdict->deficit.limit) ? verdict->deficit.limit : nullptr;
    waiter.obstacle = {FailureReason::kQueued, true, limit != nullptr ? limit : &RootOf(account),
                       limit != nullptr ? verdict->deficit.shortfall : Bytes()};
    return true;
  }
  const Instant yields_until = After(waiter.arrival, timing.patience);
  if (state_.now >= yields_until || waiter.served_for) return false;
  const std::optional<RoomToYield> yield = precedence_.FindRoomToYield(account, waiter.total);
  if (!yield) return false;
  wake = std::min({wake, yield->until, yields_until});
  waiter.obstacle = {FailureReason::kQueued, true, yield->deficit.limit, yield->deficit.shortfall};
  return true;
}

bool ObstacleFinder::IsSafe(const Waiter& waiter, Bytes total) {
  Instant unused = kNever;
  return !bankers_check_.Test(*waiter.account, total) &&
         !working_sets_.FindThreat(waiter, total, unused);
}

Bytes ObstacleFinder::SpareFor(const Waiter& waiter) {
  // A burst that is climbing would pass the queue for each piece of the room anyway.
  const bool passes = ContinuesBurst(*waiter.account, waiter.total) &&
                      precedence_.IsClimbing(*BursterOver(*waiter.account));
  Instant unused_wake = kNever;
  const Device& device = state_.devices[waiter.client_device->device];
  Bytes spare = std::min(RoomAt(*waiter.account) - KeptForSwitches(waiter, device, unused_wake) -
                             waiter.account->spilled(),
                         RoomWithSpilled(*waiter.domain));
  Bytes unused;
  for (const Account* level = waiter.account; level != nullptr; level = level->parent()) {
    if (!passes && contention_.WasRecentlyShort(*level)) spare = std::min(spare, unused);
    if (level->burster() != nullptr && level->held() + waiter.total <= level->declared_peak()) {
      spare = std::min(spare, level->declared_peak() - level->held());
    }
    unused += level->claim() - level->inner_claims();
  }
  if (const std::optional<RoomToYield> yield =
          precedence_.FindRoomToYield(*waiter.account, spare)) {
    spare -= yield->deficit.shortfall;
  }
  if (!passes) return Bytes((spare - waiter.total).count() / 2);
  if (const std::optional<UnsafeVerdict> verdict = bankers_check_.Test(*waiter.account, spare)) {
    spare -= verdict->margin;
  }
  return spare - waiter.total;
}

}  // namespace mb::core
