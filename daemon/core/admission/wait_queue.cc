#include "daemon/core/admission/wait_queue.h"

#include <algorithm>
#include <utility>

#include "daemon/core/admission/drain_check.h"
#include "daemon/core/model/spill_rules.h"

namespace mb::core {
namespace {

// A waiter's prospect changes the obstacles of others, and those change their prospects. That ends
// within a few passes. If a bug made it go round in a circle, the daemon must still answer.
constexpr size_t kReplansEach = 16;

bool HasStarted(const Waiter& waiter) {
  const ClientDeviceState& client_device = *waiter.client_device;
  const Domain& domain = *client_device.client->domain;
  return waiter.restores ||
         !(domain.job ? DomainStateOf(client_device).account.peak_held() : client_device.peak)
              .zero();
}

bool IsFinal(const Waiter& waiter, const Device& device) {
  const FailureReason reason = waiter.obstacle.reason;
  return reason == FailureReason::kNeverFits ||
         (reason == FailureReason::kUnhealthy && !device.hangs && !waiter.restores);
}

// Whether it waits for room, rather than for a person or the device.
bool Competes(const Waiter& waiter) {
  const FailureReason reason = waiter.obstacle.reason;
  return reason != FailureReason::kFrozen && reason != FailureReason::kUnhealthy &&
         reason != FailureReason::kSuspended;
}

// Whether it waits for a spill or a switch that is under way. That ends in an event, if only in its
// timeout.
bool AwaitsSpill(const Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  if (obstacle.reason != FailureReason::kQueued) return waiter.prospect == SpillProspect::kServed;
  return obstacle.blocker == nullptr ? !waiter.restores && waiter.request.default_wait
                                     : obstacle.blocker->prospect == SpillProspect::kServed;
}

// Whether a deadline that no user chose stands still. A process that is spilled could not go on
// after a refusal either, and one that takes back what it has lent would not have had to ask. A
// scheduler's job that waits for its first context has yet to start.
bool OutlastsDeadline(const Waiter& waiter) {
  const Account& client = waiter.client_device->account;
  const bool starts = waiter.request.before_context && waiter.domain->parent() == nullptr;
  return waiter.request.default_wait &&
         (starts || waiter.prospect >= SpillProspect::kOnItsTurn || !client.spilled().zero() ||
          (!client.lent().zero() && waiter.total <= client.lent()));
}

Demand DemandOf(const Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  const bool lacks = obstacle.reason == FailureReason::kNoRoom && !obstacle.hopeless &&
                     obstacle.kept_for == nullptr;
  return {.requester = waiter.client_device,
          .domain = waiter.domain,
          .limit = lacks ? obstacle.limit : nullptr,
          .rank = waiter.rank(),
          .arrival = waiter.arrival,
          .deadline = waiter.deadline,
          .size = WithSpilled(waiter),
          .shortfall = obstacle.shortfall,
          .least = std::max(waiter.request.restore_least.value_or(waiter.total), kSegmentUnit),
          .held_back = waiter.held_back};
}

// Slack may hide a shortage at first, so each pass looks again.
void NoteRunningOut(Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  if (waiter.ran_out || waiter.restores || obstacle.reason != FailureReason::kNoRoom) return;
  const ClientDeviceState& requester = *waiter.client_device;
  const Bytes more = waiter.total - requester.account.lent();
  waiter.ran_out = !more.zero() && RunsOutUnder(*obstacle.limit, more);
  if (waiter.ran_out)
    requester.client->ran_out = std::min(requester.client->ran_out, waiter.arrival);
}

void CountWaiter(const Waiter& waiter, bool waiting, Instant now) {
  for (Domain* job = waiter.client_device->client->domain; job->job; job = job->parent) {
    if (waiting && job->burster.waiters++ == 0) job->waiting_since = now;
    if (!waiting && --job->burster.waiters == 0) job->waited += now - job->waiting_since;
  }
  ClientDeviceState& client_device = *waiter.client_device;
  Burster& own = client_device.account.has_declared_peak() ? client_device.client->burster
                                                           : client_device.learned;
  waiting ? ++own.waiters : --own.waiters;
}

}  // namespace

WaitQueue::WaitQueue(CoreState& state, EventRecorder& recorder, Reclaimer& reclaimer,
                     UnmanagedMemory& unmanaged, const SharedBufferTable& buffer_table,
                     const PendingOpens& pending_opens, DescribeCause describe_cause)
    : state_(state),
      recorder_(recorder),
      reclaimer_(reclaimer),
      unmanaged_(unmanaged),
      describe_cause_(describe_cause),
      deadlock_detector_(state, buffer_table, pending_opens),
      queues_(state.devices.size()),
      margins_(state, reclaimer.spills()),
      contention_(state.ledger),
      obstacles_(state, reclaimer.spills(), contention_) {}

void WaitQueue::Add(Waiter& waiter) {
  waiter.priority = PriorityOf(*waiter.client_device);
  waiter.started |= HasStarted(waiter);
  InsertNewcomer();
  if (waiter.client_device->client == actor_ && margins_.known(waiter.client_device->device)) {
    newcomer_ = &waiter;
  } else {
    Insert(waiter);
  }
  waiter.suspended = IsSuspended(*waiter.client_device->client);
  CountWaiter(waiter, true, state_.now);
  ++changes_;
}

void WaitQueue::Insert(Waiter& waiter) {
  margins_.Forget(waiter.client_device->device);
  std::vector<Waiter*>& waiters = queues_[waiter.client_device->device].waiters;
  waiters.insert(std::upper_bound(waiters.begin(), waiters.end(), &waiter, GoesBefore), &waiter);
}

void WaitQueue::InsertNewcomer() {
  if (newcomer_ != nullptr) Insert(*std::exchange(newcomer_, nullptr));
}

void WaitQueue::Remove(Waiter& waiter) {
  InsertNewcomer();
  margins_.Forget(waiter.client_device->device);
  std::erase(queues_[waiter.client_device->device].waiters, &waiter);
  OnWaiterLeft(waiter);
}

void WaitQueue::OnWaiterLeft(const Waiter& waiter) {
  CountWaiter(waiter, false, state_.now);
  ++changes_;
}

void WaitQueue::OnLimitsChanged() {
  InsertNewcomer();
  actor_ = nullptr;
  obstacles_.OnLimitsChanged();
  ++changes_;
  for (Queue& queue : queues_) {
    for (Waiter* waiter : queue.waiters) {
      waiter->priority = PriorityOf(*waiter->client_device);
      waiter->suspended = IsSuspended(*waiter->client_device->client);
    }
    std::stable_sort(queue.waiters.begin(), queue.waiters.end(), GoesBefore);
  }
}

void WaitQueue::OnEventOf(const Client& client) {
  if (!state_.settings.always_pass) actor_ = &client;
}

void WaitQueue::Settle(Outcomes& outcomes) {
  const bool check_is_due = deadlock_detector_.NextTick() <= state_.now;
  bool review_is_due = check_is_due || review_at_ <= state_.now;
  const Client* actor = std::exchange(actor_, nullptr);
  if (review_is_due) actor = nullptr;
  bool waiting = false;
  do {
    for (DeviceIndex device = 0; device < queues_.size(); ++device) {
      Settle(device, actor, outcomes);
      waiting |= !queues_[device].waiters.empty();
    }
  } while ((std::exchange(review_is_due, false) && ReviewDrains()) ||
           (check_is_due && BreakDeadlock(outcomes)));
  uint64_t version = changes_ + deadlock_detector_.version();
  for (const Device& device : state_.devices) version += device.spill_steps;
  if (std::exchange(checked_version_, version) != version && waiting && !check_is_due)
    deadlock_detector_.ScheduleSearch();
}

void WaitQueue::Settle(DeviceIndex device, const Client* actor, Outcomes& outcomes) {
  if (actor != nullptr && margins_.known(device) && SkipPass(actor->per_device[device], outcomes)) {
    return;
  }
  if (newcomer_ != nullptr && newcomer_->client_device->device == device) InsertNewcomer();
  margins_.Forget(device);
  Queue& queue = queues_[device];
  queue.wake = kNever;
  if (queue.waiters.empty() && !reclaimer_.pressure().UnderPressure(device)) return;
  queue.replans_left = kReplansEach * (queue.waiters.size() + 1);
  while (Pass(device, outcomes)) {
  }
  // Margins pay only in a run of such events, so others are spared the measuring.
  if (actor == nullptr || queue.changed || queue.waiters.empty()) return;
  margins_.Measure(device, queue.waiters, contention_.shortfalls());
  queue.wake_of_pass = queue.wake;
  queue.granted = nullptr;
}

bool WaitQueue::SkipPass(const ClientDeviceState& actor, Outcomes& outcomes) {
  Queue& queue = queues_[actor.device];
  Waiter* newcomer =
      newcomer_ != nullptr && newcomer_->client_device == &actor ? newcomer_ : nullptr;
  if (state_.now >= queue.wake_of_pass || (newcomer != nullptr && !IsOrdinary(*newcomer)) ||
      !margins_.Update(actor, newcomer != nullptr ? MostGranted(newcomer->request) : Bytes())) {
    return false;
  }
  queue.wake = queue.wake_of_pass;
  contention_.Resume(queue.pass, newcomer);
  lacks_.clear();
  if (newcomer != nullptr) {
    if (obstacles_.Find(*newcomer, queue.wake)) {
      newcomer->limits_checked = 0;
      newcomer->verdict.reset();
      return false;
    }
    // As in Pass(), which with spillers starts over after passing a waiter.
    if (state_.devices[actor.device].spillers.empty()) {
      margins_.AddLacksOver(actor.account, newcomer, lacks_);
    } else if (!GoesBefore(newcomer, queue.waiters.front())) {
      queue.wake = queue.wake_of_pass;
    }
    newcomer_ = nullptr;
    OnWaiterLeft(*newcomer);
    outcomes.Grant(*newcomer);
    contention_.Resume(queue.pass, nullptr);
    margins_.Update(actor, Bytes());
  }

  // Reclaim has nothing new to do under other limits. After a grant, it has yet to see the exact
  // shortfalls.
  margins_.AddLacksOver(actor.account, nullptr, lacks_);
  if (queue.granted != nullptr) margins_.AddLacksOver(*queue.granted, nullptr, lacks_);
  queue.granted = newcomer != nullptr ? &actor.account : nullptr;
  if (lacks_.empty()) return true;
  std::ranges::sort(lacks_, {}, &QueueMargins::Lack::order);
  shortfalls_.clear();
  for (const QueueMargins::Lack& lack : lacks_) shortfalls_.push_back(lack.shortfall);
  demands_.clear();
  const auto wanted_within = [this](const Account& account) {
    return contention_.WantedWithin(account);
  };
  reclaimer_.Reclaim(
      {actor.device, shortfalls_, /*driver_is_full=*/false, wanted_within, demands_});
  return true;
}

bool WaitQueue::ReviewDrains() {
  review_at_ = kNever;
  bool any = false;
  const auto drains = [](const Waiter* waiter) { return waiter->drains; };
  for (Queue& queue : queues_) {
    const bool before = std::any_of(queue.waiters.begin(), queue.waiters.end(), drains);
    review_at_ = std::min(review_at_, CheckDrains(state_, queue.waiters));
    if (!before && std::none_of(queue.waiters.begin(), queue.waiters.end(), drains)) continue;
    for (Waiter* waiter : queue.waiters) waiter->started |= waiter->drains;
    std::stable_sort(queue.waiters.begin(), queue.waiters.end(), GoesBefore);
    any = true;
  }
  return any;
}

bool WaitQueue::BreakDeadlock(Outcomes& outcomes) {
  std::vector<Waiter*> all;
  for (const Queue& queue : queues_) {
    all.insert(all.end(), queue.waiters.begin(), queue.waiters.end());
  }
  const std::optional<DeadlockDetector::Victim> victim = deadlock_detector_.FindVictim(all);
  // A waiter in a deadlock is no longer held back from spilling others.
  if (!victim) return deadlock_detector_.TakeFoundNew();
  Waiter& waiter = *victim->waiter;
  if (victim->fits) {
    waiter.forced = true;  // The next pass grants it.
  } else {
    deadlock_detector_.OnRefused(waiter);
    waiter.obstacle.reason = FailureReason::kDeadlock;
    Remove(waiter);
    outcomes.Refuse(waiter);
  }
  return true;
}

Instant WaitQueue::NextTick() const {
  Instant next = std::min(deadlock_detector_.NextTick(), review_at_);
  for (const Queue& queue : queues_) next = std::min(next, queue.wake);
  return next;
}

bool WaitQueue::Pass(DeviceIndex device, Outcomes& outcomes) {
  Queue& queue = queues_[device];
  const Device& device_state = state_.devices[device];
  contention_.Begin(++queue.pass);
  queue.wake = kNever;
  newcomers_.clear();

  bool expired = false;
  bool driver_is_full = false;
  bool passed = false;
  size_t kept = 0;
  for (Waiter* waiter : queue.waiters) {
    const bool obstructed = obstacles_.Find(*waiter, queue.wake);
    if (!obstructed || IsFinal(*waiter, device_state) || waiter->request.only_if_room) {
      if (!obstructed) contention_.AddGrant(*waiter);
      passed |= !obstructed && kept > 0;
      OnWaiterLeft(*waiter);
      obstructed ? outcomes.Refuse(*waiter) : outcomes.Grant(*waiter);
      continue;
    }
    queue.waiters[kept++] = waiter;
    contention_.Add(*waiter);
    NoteRunningOut(*waiter);
    driver_is_full |= waiter->obstacle.reason == FailureReason::kDriver;
    if (!waiter->announced) newcomers_.push_back(waiter);
    if (waiter->deadline <= state_.now) {
      expired = true;
    } else {
      queue.wake = std::min(queue.wake, waiter->deadline);
    }
  }
  queue.changed = kept < queue.waiters.size() || !newcomers_.empty();
  queue.waiters.resize(kept);
  // Those that were passed lack more than their obstacles say, and a spill is planned from that.
  if (passed && !device_state.spillers.empty()) return true;

  for (Waiter* waiter : newcomers_) OnNewWaiter(*waiter, device_state);
  const bool made_room = Reclaim(device, driver_is_full);

  for (Waiter* waiter : queue.waiters) NoteCause(*waiter);
  const bool refused = expired && !made_room && RefuseExpired(device, outcomes);
  for (const Waiter* waiter : newcomers_) {
    Event wait = recorder_.MakeEvent(EventKind::kWait, *waiter->client_device);
    wait.bytes = waiter->total;
    wait.wait_cause = waiter->causes.present();
    recorder_.Activity(wait);
  }
  return refused || made_room;
}

inline void WaitQueue::NoteCause(Waiter& waiter) const {
  const Obstacle& obstacle = waiter.obstacle;
  const WaitCauses::Sort sort{obstacle.reason, waiter.prospect, obstacle.held_for_peaks,
                              obstacle.limit, obstacle.kept_for};
  if (waiter.causes.IsPresent(sort)) return;
  waiter.causes.Change(sort, describe_cause_(state_, waiter), state_.now);
}

bool WaitQueue::Reclaim(DeviceIndex device, bool driver_is_full) {
  std::vector<Waiter*>& waiters = queues_[device].waiters;
  const bool can_spill = !state_.devices[device].spillers.empty();
  const bool could_spill = std::exchange(queues_[device].could_spill, can_spill);
  demands_.clear();
  for (size_t index = 0; can_spill && index < waiters.size(); ++index) {
    if (Competes(*waiters[index])) demands_.push_back(DemandOf(*waiters[index]));
  }
  const auto wanted_within = [this](const Account& account) {
    return contention_.WantedWithin(account);
  };
  const bool made_room = reclaimer_.Reclaim(
      {device, contention_.shortfalls(), driver_is_full, wanted_within, demands_});
  if (!can_spill && !could_spill) return made_room;

  bool replan = false;
  auto demand = demands_.begin();
  for (Waiter* waiter : waiters) {
    replan |= OnProspect(*waiter, can_spill && Competes(*waiter) ? *demand++ : Demand());
  }
  if (!replan) return made_room;
  std::stable_sort(waiters.begin(), waiters.end(), GoesBefore);
  size_t& left = queues_[device].replans_left;
  if (left == 0) {
    failed_to_settle_ = true;
    return made_room;
  }
  --left;
  return true;
}

bool WaitQueue::OnProspect(Waiter& waiter, const Demand& demand) {
  const bool outlasted = OutlastsDeadline(waiter);
  const bool served = demand.prospect == SpillProspect::kServed;
  bool again =
      served != (std::exchange(waiter.prospect, demand.prospect) == SpillProspect::kServed);
  again |= !std::exchange(waiter.in_steps, demand.in_steps) && demand.in_steps;
  waiter.due = demand.due;
  if (demand.harder_limit != nullptr) {
    again |= std::exchange(waiter.harder_limit, demand.harder_limit) != demand.harder_limit;
  }
  if (waiter.served_since != kNever) *waiter.served_for += state_.now - waiter.served_since;
  waiter.served_since = served ? state_.now : kNever;
  if (served && !waiter.served_for) waiter.served_for.emplace();

  // One that was half restored has not had its turn yet.
  if (waiter.client_device->turn.displaced && !waiter.restores) {
    again |= std::exchange(waiter.place, waiter.arrival) != waiter.arrival;
  }
  const bool will_be_served = waiter.prospect >= SpillProspect::kOnItsTurn;
  if (outlasted || OutlastsDeadline(waiter)) {
    waiter.deadline = std::max(waiter.deadline, After(state_.now, waiter.request.wait));
    Instant& wake = queues_[waiter.client_device->device].wake;
    if (waiter.deadline > state_.now) wake = std::min(wake, waiter.deadline);
  }
  return (will_be_served && !std::exchange(waiter.started, true)) || again;
}

void WaitQueue::OnNewWaiter(Waiter& waiter, const Device& device) {
  waiter.announced = true;
  ClientDeviceState& client_device = *waiter.client_device;
  reclaimer_.OnWaiter(client_device);
  deadlock_detector_.OnNewWaiter(waiter);
  // The figure for unmanaged memory may be a second old, and its user may have gone since.
  if (waiter.obstacle.limit == &device.account && device.account.max() < device.account.budget()) {
    waiter.sample = unmanaged_.RefreshBy(waiter.client_device->device, waiter.deadline);
  }
}

bool WaitQueue::RefuseExpired(DeviceIndex device, Outcomes& outcomes) {
  Queue& queue = queues_[device];
  for (Waiter* waiter : queue.waiters) {
    if (waiter->deadline > state_.now) continue;
    if (AwaitsSpill(*waiter) || OutlastsDeadline(*waiter)) {
      waiter->reclaim_began = kNever;
      continue;
    }
    if (waiter->reclaim_began == kNever) waiter->reclaim_began = state_.now;
    const Instant reclaim_ends =
        std::max(waiter->asked, waiter->reclaim_began) + state_.settings.timing.reclaim;
    if (state_.now < reclaim_ends && MayYetFit(*waiter)) {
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
  const DeviceIndex device = waiter.client_device->device;
  const Obstacle& obstacle = waiter.obstacle;
  if (!Competes(waiter)) return false;
  if (!unmanaged_.SampleArrived(device, waiter.sample)) return true;
  return reclaimer_.Pending(device, *obstacle.limit, obstacle.reason == FailureReason::kDriver);
}

}  // namespace mb::core
