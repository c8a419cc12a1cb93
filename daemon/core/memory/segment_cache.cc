#include "daemon/core/memory/segment_cache.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace mb::core {
namespace {

// What held and idle bytes may come to under `account`. On a device, idle segments leave the room
// for the contexts that are expected and for one more, since a sample shows a context only later.
Bytes LimitWithIdle(const Account& account) {
  if (account.parent() != nullptr) return account.held_max();
  const auto& root = static_cast<const DeviceAccount&>(account);
  return std::min(root.held_max(), root.usable() - root.room_for_contexts_and_newcomer());
}

}  // namespace

SegmentCache::SegmentCache(CoreState& state, EventRecorder& recorder)
    : state_(state),
      recorder_(recorder),
      domains_with_idle_(state.devices.size()),
      releasing_count_(state.devices.size()) {}

template <typename Change>
void SegmentCache::WithPool(Domain& domain, DeviceIndex device, Change change) {
  DomainDeviceState& domain_device = domain.per_device[device];
  const Bytes before = domain_device.pool.report().cached_bytes;
  change(domain_device.pool,
         [&](const IdleSegment& idle) { Release(device, idle.memory, idle.size); });
  const Bytes after = domain_device.pool.report().cached_bytes;
  if (after > before) Ledger::AddCached(domain_device.account, after - before);
  if (after < before) Ledger::RemoveCached(domain_device.account, before - after);
  if (before.zero() && !after.zero()) domains_with_idle_[device].emplace(domain.id, &domain);
  if (!before.zero() && after.zero()) domains_with_idle_[device].erase(domain.id);
}

void SegmentCache::SetLimits(Domain& domain, DeviceIndex device, const PoolLimits& limits) {
  WithPool(domain, device,
           [&](Pool& pool, Pool::Release release) { pool.SetLimits(limits, release); });
}

std::optional<IdleSegment> SegmentCache::Take(const ClientDeviceState& client_device,
                                              Backing backing, Bytes size, Bytes most) {
  std::optional<IdleSegment> segment;
  WithPool(*client_device.client->domain, client_device.device, [&](Pool& pool, Pool::Release) {
    segment = pool.Take(PeerOf(*client_device.client).uid, backing, size, most);
  });
  return segment;
}

void SegmentCache::Miss(const ClientDeviceState& client_device, uint64_t count, Bytes size) {
  WithPool(*client_device.client->domain, client_device.device,
           [&](Pool& pool, Pool::Release release) { pool.Miss(count, size, release); });
}

void SegmentCache::Put(Domain& domain, DeviceIndex device, const IdleSegment& segment) {
  // Under a cap that was lowered, a freed segment must not stay on the device.
  for (const Account* level = &domain.per_device[device].account; level != nullptr;
       level = level->parent()) {
    if (level->held() + level->cached() + segment.size > LimitWithIdle(*level)) {
      return Release(device, segment.memory, segment.size);
    }
  }
  WithPool(domain, device, [&](Pool& pool, Pool::Release release) { pool.Put(segment, release); });
}

void SegmentCache::Release(DeviceIndex device, ChargeId memory, Bytes size) {
  const bool awaited = state_.devices[device].unhealthy.empty();
  releasing_.emplace(memory, InFlight{device, size, awaited ? current_ : CallId{}});
  ++releasing_count_[device];
  if (Raw(current_) != 0) {
    Reply& reply = replies_[current_];
    if (awaited) ++reply.outstanding;
    reply.bytes += size;
  }
  state_.effects.Release(device, memory);
}

void SegmentCache::MakeRoom(DeviceIndex device, Account& account) {
  for (Account* level = &account; level != nullptr; level = level->parent()) {
    const auto excess = [level] {
      return std::min(level->cached(), level->held() + level->cached() - LimitWithIdle(*level));
    };
    for (auto next = domains_with_idle_[device].begin(); !excess().zero();) {
      Domain& domain = *(next++)->second;
      if (domain.per_device[device].account.IsWithin(*level)) ReleaseIdle(domain, device, excess());
    }
  }
}

void SegmentCache::Empty(Domain& domain, DeviceIndex device) {
  ReleaseIdle(domain, device, Bytes::Unlimited());
}

void SegmentCache::Empty(DeviceIndex device) {
  while (!domains_with_idle_[device].empty())
    Empty(*domains_with_idle_[device].begin()->second, device);
}

void SegmentCache::ReleaseIdle(Domain& domain, DeviceIndex device, Bytes wanted) {
  Bytes taken;
  WithPool(domain, device, [&](Pool& pool, Pool::Release release) {
    while (!pool.empty() && taken < wanted) {
      const IdleSegment victim = pool.TakeVictim();
      taken += victim.size;
      release(victim);
    }
  });
  if (taken.zero()) return;
  Event event = recorder_.MakeEvent(EventKind::kReclaim, device, domain);
  event.bytes = taken;
  recorder_.Activity(event);
}

void SegmentCache::BeginReply(CallId call) {
  current_ = call;
  replies_.emplace(call, Reply{});
}

void SegmentCache::EndReply(const absl::Status& status) {
  AdvanceReply(std::exchange(current_, CallId{}), status);
}

void SegmentCache::OnReleased(ChargeId memory, const absl::Status& result) {
  const auto node = releasing_.extract(memory);
  if (node.empty()) return;
  const InFlight& segment = node.mapped();
  Device& device = state_.devices[segment.device];
  --releasing_count_[segment.device];
  if (result.ok()) {
    ++device.driver_frees;
  } else {
    Quarantine(segment.device, memory, segment.size);
  }
  AdvanceReply(segment.call, absl::OkStatus());
}

void SegmentCache::Quarantine(DeviceIndex index, ChargeId memory, Bytes size) {
  Device& device = state_.devices[index];
  device.quarantined += size;
  state_.ledger.Charge(device.account, size, state_.now);
  Event event = recorder_.MakeEvent(EventKind::kQuarantine, index);
  event.bytes = size;
  event.charge = memory;
  recorder_.Activity(event);
  MakeRoom(index, device.account);
}

void SegmentCache::SetHealth(DeviceIndex device, const std::string& problem) {
  state_.devices[device].unhealthy = problem;
  if (problem.empty()) return;
  std::vector<CallId> calls;
  for (auto& [memory, segment] : releasing_) {
    if (segment.device == device) calls.push_back(std::exchange(segment.call, CallId{}));
  }
  std::sort(calls.begin(), calls.end());
  for (const CallId call : calls) AdvanceReply(call, absl::OkStatus());
}

void SegmentCache::AdvanceReply(CallId call, const absl::Status& result) {
  const auto found = replies_.find(call);
  if (found == replies_.end()) return;
  Reply& reply = found->second;
  reply.status.Update(result);
  if (--reply.outstanding > 0) return;
  state_.Reply(call, reply.status.ok() ? Answer(Released{reply.bytes}) : reply.status);
  replies_.erase(found);
}

void SegmentCache::AbortReplies(const absl::Status& status) {
  for (const auto& [call, reply] : replies_) state_.Reply(call, status);
  replies_.clear();
}

absl::Status UnhealthyError(const CoreState& state, DeviceIndex device) {
  const Device& device_state = state.devices[device];
  return {device_state.hangs ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrFormat("device %d is unhealthy: %s", device, device_state.unhealthy)};
}

}  // namespace mb::core
