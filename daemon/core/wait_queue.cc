#include "daemon/core/wait_queue.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "daemon/core/binding.h"
#include "daemon/core/precedence.h"

namespace mb::core {
namespace {

bool GoesBefore(const Waiter* a, const Waiter* b) {
  return std::tie(b->priority, a->arrival) < std::tie(a->priority, b->arrival);
}

bool IsFinal(FailureReason reason, const Device& device) {
  return reason == FailureReason::kNeverFits ||
         (reason == FailureReason::kUnhealthy && !device.hangs);
}

// What the device could give if every holder left. Quarantined memory never comes back.
Bytes Attainable(const Device& device) { return device.account.max - device.quarantined; }

void CountWaiter(const Waiter& waiter, bool waiting, Instant now) {
  for (Domain* job = waiter.stake->client->domain; job->job; job = job->parent) {
    if (waiting && job->burster.waiters++ == 0) job->waiting_since = now;
    if (!waiting && --job->burster.waiters == 0) job->waited += now - job->waiting_since;
  }
  Burster& own = waiter.stake->client->burster;
  if (waiter.stake->account.burster != nullptr) waiting ? ++own.waiters : --own.waiters;
}

}  // namespace

WaitQueue::WaitQueue(World& world, Recorder& recorder, Stock& stock, Reclaimer& reclaimer,
                     Unmanaged& unmanaged, const Shelf& shelf, const NameWaits& name_waits)
    : world_(world),
      recorder_(recorder),
      stock_(stock),
      reclaimer_(reclaimer),
      unmanaged_(unmanaged),
      safety_(world.ledger),
      deadlocks_(world, shelf, name_waits),
      queues_(world.devices.size()) {}

void WaitQueue::Add(Waiter& waiter) {
  waiter.priority = waiter.stake->client->domain->settings.priority;
  waiter.blocks_from = After(waiter.arrival, world_.settings.timing.passing);
  std::vector<Waiter*>& waiters = queues_[waiter.stake->device].waiters;
  waiters.insert(std::upper_bound(waiters.begin(), waiters.end(), &waiter, GoesBefore), &waiter);
  CountWaiter(waiter, true, world_.now);
  ++changes_;
}

void WaitQueue::Remove(Waiter& waiter) {
  std::erase(queues_[waiter.stake->device].waiters, &waiter);
  Left(waiter);
}

void WaitQueue::Left(const Waiter& waiter) {
  CountWaiter(waiter, false, world_.now);
  ++changes_;
}

void WaitQueue::OnLimitsChanged() {
  ++limits_version_;
  for (Queue& queue : queues_) {
    for (Waiter* waiter : queue.waiters) {
      waiter->priority = waiter->stake->client->domain->settings.priority;
    }
    std::stable_sort(queue.waiters.begin(), queue.waiters.end(), GoesBefore);
  }
}

void WaitQueue::Settle(Outcomes& outcomes) {
  const bool check_is_due = deadlocks_.NextTick() <= world_.now;
  bool waiting = false;
  do {
    for (DeviceIndex device = 0; device < queues_.size(); ++device) {
      Queue& queue = queues_[device];
      queue.wake = kNever;
      if (queue.waiters.empty() && !reclaimer_.Active(device)) continue;
      while (Pass(device, outcomes)) {
      }
      waiting |= !queue.waiters.empty();
    }
  } while (check_is_due && BreakDeadlock(outcomes));
  const uint64_t state = changes_ + deadlocks_.version();
  if (std::exchange(checked_state_, state) != state && waiting && !check_is_due) deadlocks_.Arm();
}

bool WaitQueue::BreakDeadlock(Outcomes& outcomes) {
  std::vector<Waiter*> all;
  for (const Queue& queue : queues_) {
    all.insert(all.end(), queue.waiters.begin(), queue.waiters.end());
  }
  const std::optional<Deadlocks::Cure> cure = deadlocks_.Check(all);
  if (!cure) return false;
  if (cure->grant) {
    cure->waiter->forced = true;
  } else {
    cure->waiter->obstacle.reason = FailureReason::kDeadlock;
    Remove(*cure->waiter);
    outcomes.Refuse(*cure->waiter);
  }
  return true;
}

Instant WaitQueue::NextTick() const {
  Instant next = deadlocks_.NextTick();
  for (const Queue& queue : queues_) next = std::min(next, queue.wake);
  return next;
}

bool WaitQueue::Pass(DeviceIndex device, Outcomes& outcomes) {
  Queue& queue = queues_[device];
  const Device& state = world_.devices[device];
  contention_.Begin(++queue.pass);
  queue.wake = kNever;
  newcomers_.clear();

  bool expired = false;
  bool driver_is_full = false;
  size_t kept = 0;
  for (Waiter* waiter : queue.waiters) {
    const bool obstructed = Obstruct(*waiter, state, queue);
    if (!obstructed || IsFinal(waiter->obstacle.reason, state) || waiter->request.only_if_room) {
      if (!obstructed) contention_.AddGrant(*waiter);
      Left(*waiter);
      obstructed ? outcomes.Refuse(*waiter) : outcomes.Grant(*waiter);
      continue;
    }
    queue.waiters[kept++] = waiter;
    contention_.Add(*waiter, world_.now);
    driver_is_full |= waiter->obstacle.reason == FailureReason::kDriver;
    if (!waiter->announced) newcomers_.push_back(waiter);
    if (waiter->deadline <= world_.now) {
      expired = true;
    } else {
      queue.wake = std::min(queue.wake, waiter->deadline);
    }
  }
  queue.waiters.resize(kept);

  // Memory that clients give back for a full driver helps only once the driver has it.
  if (driver_is_full) stock_.Empty(device);
  for (Waiter* waiter : newcomers_) Announce(*waiter, state);
  const bool evicted = reclaimer_.Pursue(device, contention_.demands(), queue.pass);

  const bool refused = expired && !evicted && RefuseExpired(device, outcomes);
  for (const Waiter* waiter : newcomers_) {
    recorder_.Activity(EventKind::kWait, *waiter->stake, waiter->total);
  }
  return refused || evicted;
}

inline bool WaitQueue::Obstruct(Waiter& waiter, const Device& device, Queue& queue) {
  // A client's account has no limit of its own, so its domain's is the first that counts.
  Account& account = *waiter.domain;
  if (!device.unhealthy.empty()) [[unlikely]] {
    waiter.obstacle = {FailureReason::kUnhealthy, false, &RootOf(account)};
    return true;
  }
  if (waiter.binds != nullptr) [[unlikely]] {
    return ObstructBinding(waiter, device, queue);
  }
  if (waiter.limits_checked != limits_version_) {
    waiter.limits_checked = limits_version_;
    if (const Lack lack = FindLackAlone(account, waiter.total, device.spec.budget);
        lack.limit != nullptr) {
      waiter.obstacle = {FailureReason::kNeverFits, false, lack.limit, lack.shortfall};
      return true;
    }
  }
  if (account.frozen) {
    Account* frozen = &account;
    while (!frozen->domain->frozen) frozen = frozen->parent;
    waiter.obstacle = {FailureReason::kFrozen, false, frozen};
    return true;
  }
  if (const Lack lack = FindLack(account, waiter.total); lack.limit != nullptr) {
    const bool hopeless =
        waiter.total + lack.limit->guarantees + device.quarantined > lack.limit->max &&
        FindLackAlone(account, waiter.total, Attainable(device)).limit != nullptr;
    waiter.obstacle = {FailureReason::kNoRoom, false, lack.limit, lack.shortfall, hopeless};
    return true;
  }
  return ObstructFitting(waiter, device, queue);
}

bool WaitQueue::ObstructBinding(Waiter& waiter, const Device& device, Queue& queue) {
  const DeviceIndex index = waiter.stake->device;
  waiter.total = SizeToBind(world_, *waiter.binds, index);
  if (waiter.total.zero()) return false;
  if (std::exchange(waiter.limits_checked, limits_version_) != limits_version_) {
    if (const Lack lack = FindLastingLackToBind(world_, *waiter.binds, index);
        lack.limit != nullptr) {
      waiter.obstacle = {FailureReason::kNeverFits, false, lack.limit, lack.shortfall};
      return true;
    }
  }
  const Lack lack = FindLackToBind(world_, *waiter.binds, index);
  if (lack.limit == nullptr) return ObstructFitting(waiter, device, queue);
  // Until another job ends, neither reclaim nor holding others back could make the room.
  const bool hopeless =
      FindLackAlone(*waiter.domain, waiter.total, Attainable(device)).limit != nullptr;
  waiter.obstacle = {FailureReason::kNoRoom, false, lack.limit, lack.shortfall, hopeless};
  return true;
}

bool WaitQueue::ObstructFitting(Waiter& waiter, const Device& device, Queue& queue) {
  Account& account = *waiter.account;
  if (const auto& refusal = waiter.driver_refusal;
      refusal && refusal->returns == device.returns && world_.now < refusal->retry_at) {
    waiter.obstacle = {FailureReason::kDriver, false, &RootOf(account), waiter.total};
    queue.wake = std::min(queue.wake, refusal->retry_at);
    return true;
  }
  if (waiter.forced) return false;

  // Only a request that would otherwise fail is granted though it is unsafe.
  const bool has_time = world_.now < waiter.deadline || waiter.request.only_if_room;
  const bool continues = ContinuesBurst(account, waiter.total);
  const bool starts_burst = has_time && !continues && BursterOver(account) != nullptr;
  if (const std::optional<Obstacle> behind = contention_.FindBlocker(waiter, starts_burst)) {
    if (continues && safety_.CanFinish(account, waiter.total)) return false;
    waiter.obstacle = *behind;
    return true;
  }
  if (!has_time) return false;

  const Duration stall = world_.settings.timing.stall;
  std::optional<Danger>& danger = waiter.danger;
  if (!danger || !safety_.StillHolds(*danger, account, waiter.total) ||
      After(danger->last_change, stall) <= world_.now) {
    danger = safety_.Test(account, waiter.total, world_.now);
  }
  if (!danger || After(danger->last_change, stall) <= world_.now) {
    return ObstructSafe(waiter, queue);
  }
  queue.wake = std::min(queue.wake, After(danger->last_change, stall));
  // The lack may be on another device, whose queue this one cannot speak for.
  Account* limit = account.IsWithin(*danger->lack.limit) ? danger->lack.limit : nullptr;
  waiter.obstacle = {FailureReason::kQueued, true, limit != nullptr ? limit : &RootOf(account),
                     limit != nullptr ? danger->lack.shortfall : Bytes()};
  return true;
}

bool WaitQueue::ObstructSafe(Waiter& waiter, Queue& queue) {
  if (world_.now >= waiter.blocks_from) return false;
  const std::optional<Yield> yield = FindYield(world_, *waiter.account, waiter.total);
  if (!yield) return false;
  queue.wake = std::min({queue.wake, yield->until, waiter.blocks_from});
  waiter.obstacle = {FailureReason::kQueued, true, yield->lack.limit, yield->lack.shortfall};
  return true;
}

void WaitQueue::Announce(Waiter& waiter, const Device& device) {
  waiter.announced = true;
  reclaimer_.OnWaiter(*waiter.stake);
  // The figure for unmanaged memory may be a second old, and its user may have gone since.
  if (waiter.obstacle.limit == &device.account && device.account.max < device.account.budget) {
    waiter.sample = unmanaged_.RefreshBy(waiter.stake->device, waiter.deadline);
  }
}

bool WaitQueue::RefuseExpired(DeviceIndex device, Outcomes& outcomes) {
  Queue& queue = queues_[device];
  for (Waiter* waiter : queue.waiters) {
    if (waiter->deadline > world_.now) continue;
    const Instant reclaim_ends = waiter->asked + world_.settings.timing.reclaim;
    if (world_.now < reclaim_ends && MayYetFit(*waiter)) {
      queue.wake = std::min(queue.wake, reclaim_ends);
      continue;
    }
    // One at a time, since those that queue behind it may now be granted.
    std::erase(newcomers_, waiter);
    Remove(*waiter);
    outcomes.Refuse(*waiter);
    return true;
  }
  return false;
}

bool WaitQueue::MayYetFit(const Waiter& waiter) const {
  const DeviceIndex device = waiter.stake->device;
  const Obstacle& obstacle = waiter.obstacle;
  if (obstacle.reason == FailureReason::kFrozen || obstacle.reason == FailureReason::kUnhealthy) {
    return false;
  }
  if (!unmanaged_.Arrived(device, waiter.sample)) return true;
  if (obstacle.reason == FailureReason::kDriver && stock_.Releasing(device)) return true;
  return reclaimer_.Pending(device, *obstacle.limit);
}

Bytes WaitQueue::SpareFor(const Waiter& waiter) {
  const uint64_t pass = queues_[waiter.stake->device].pass;
  // A burst that is climbing would pass the queue for each piece of the room anyway.
  const bool passes = ContinuesBurst(*waiter.account, waiter.total) &&
                      IsClimbing(world_, *BursterOver(*waiter.account));
  Bytes spare = RoomAt(*waiter.account);
  Bytes unused;
  for (const Account* level = waiter.account; level != nullptr; level = level->parent) {
    // The waiters further back have not been seen in this pass, but were in the last.
    const bool contended = level->mark.pass + 1 >= pass && level->mark.demand >= 0;
    if (contended && !passes) spare = std::min(spare, unused);
    if (level->burster != nullptr) spare = std::min(spare, level->peak - level->held);
    unused += level->claim - level->inner;
  }
  if (const std::optional<Yield> yield = FindYield(world_, *waiter.account, spare)) {
    spare -= yield->lack.shortfall;
  }
  if (!passes) return Bytes((spare - waiter.total).count() / 2);
  if (const std::optional<Danger> danger = safety_.Test(*waiter.account, spare, world_.now)) {
    spare -= danger->margin;
  }
  return spare - waiter.total;
}

}  // namespace mb::core
