#include "daemon/core/stock.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

namespace mb::core {

Stock::Stock(World& world, Recorder& recorder)
    : world_(world),
      recorder_(recorder),
      stocked_(world.devices.size()),
      releasing_count_(world.devices.size()) {}

template <typename Change>
void Stock::WithPool(Domain& domain, DeviceIndex device, Change change) {
  Share& share = domain.shares[device];
  const Bytes before = share.pool.report().cached_bytes;
  change(share.pool, [&](const IdleSegment& idle) { Release(device, idle.memory, idle.size); });
  const Bytes after = share.pool.report().cached_bytes;
  if (after > before) Ledger::AddCached(share.account, after - before);
  if (after < before) Ledger::RemoveCached(share.account, before - after);
  if (before.zero() && !after.zero()) stocked_[device].emplace(domain.id, &domain);
  if (!before.zero() && after.zero()) stocked_[device].erase(domain.id);
}

void Stock::SetLimits(Domain& domain, DeviceIndex device, const PoolLimits& limits) {
  WithPool(domain, device,
           [&](Pool& pool, Pool::Release release) { pool.SetLimits(limits, release); });
}

std::optional<IdleSegment> Stock::Take(const Stake& stake, Backing backing, Bytes size,
                                       Bytes most) {
  std::optional<IdleSegment> segment;
  WithPool(*stake.client->domain, stake.device, [&](Pool& pool, Pool::Release) {
    segment = pool.Take(PeerOf(*stake.client).uid, backing, size, most);
  });
  return segment;
}

void Stock::Miss(const Stake& stake, uint64_t count, Bytes size) {
  WithPool(*stake.client->domain, stake.device,
           [&](Pool& pool, Pool::Release release) { pool.Miss(count, size, release); });
}

void Stock::Put(Domain& domain, DeviceIndex device, const IdleSegment& segment) {
  // Under a cap that was lowered, a freed segment must not stay on the device.
  for (const Account* level = &domain.shares[device].account; level != nullptr;
       level = level->parent) {
    if (level->held + level->cached + segment.size > level->held_max) {
      return Release(device, segment.memory, segment.size);
    }
  }
  WithPool(domain, device, [&](Pool& pool, Pool::Release release) { pool.Put(segment, release); });
}

void Stock::Release(DeviceIndex device, ChargeId memory, Bytes size) {
  const bool awaited = world_.devices[device].unhealthy.empty();
  releasing_.emplace(memory, InFlight{device, size, awaited ? current_ : CallId{}});
  ++releasing_count_[device];
  if (Raw(current_) != 0) {
    Reply& reply = replies_[current_];
    if (awaited) ++reply.outstanding;
    reply.bytes += size;
  }
  world_.effects.Release(device, memory);
}

void Stock::MakeRoom(DeviceIndex device, Account& account) {
  for (Account* level = &account; level != nullptr; level = level->parent) {
    const auto excess = [level] {
      return std::min(level->cached, level->held + level->cached - level->held_max);
    };
    for (auto next = stocked_[device].begin(); !excess().zero();) {
      Domain& domain = *(next++)->second;
      if (domain.shares[device].account.IsWithin(*level)) Reclaim(domain, device, excess());
    }
  }
}

void Stock::Empty(Domain& domain, DeviceIndex device) {
  Reclaim(domain, device, Bytes::Unlimited());
}

void Stock::Empty(DeviceIndex device) {
  while (!stocked_[device].empty()) Empty(*stocked_[device].begin()->second, device);
}

void Stock::Reclaim(Domain& domain, DeviceIndex device, Bytes wanted) {
  Bytes taken;
  WithPool(domain, device, [&](Pool& pool, Pool::Release release) {
    while (!pool.empty() && taken < wanted) {
      const IdleSegment victim = pool.TakeVictim();
      taken += victim.size;
      release(victim);
    }
  });
  if (taken.zero()) return;
  Event event = recorder_.About(EventKind::kReclaim, device, domain);
  event.bytes = taken;
  recorder_.Activity(event);
}

void Stock::BeginReply(CallId call) {
  current_ = call;
  replies_.emplace(call, Reply{});
}

void Stock::EndReply(const absl::Status& status) {
  Step(std::exchange(current_, CallId{}), status);
}

void Stock::OnReleased(ChargeId memory, const absl::Status& result) {
  const auto node = releasing_.extract(memory);
  if (node.empty()) return;
  const InFlight& segment = node.mapped();
  Device& device = world_.devices[segment.device];
  --releasing_count_[segment.device];
  if (result.ok()) {
    ++device.returns;
  } else {
    Quarantine(segment.device, memory, segment.size);
  }
  Step(segment.call, absl::OkStatus());
}

void Stock::Quarantine(DeviceIndex index, ChargeId memory, Bytes size) {
  Device& device = world_.devices[index];
  device.quarantined += size;
  world_.ledger.Charge(device.account, size, world_.now);
  Event event = recorder_.About(EventKind::kQuarantine, index);
  event.bytes = size;
  event.charge = memory;
  recorder_.Activity(event);
  MakeRoom(index, device.account);
}

void Stock::SetTrouble(DeviceIndex device, const std::string& trouble) {
  world_.devices[device].unhealthy = trouble;
  if (trouble.empty()) return;
  std::vector<CallId> calls;
  for (auto& [memory, segment] : releasing_) {
    if (segment.device == device) calls.push_back(std::exchange(segment.call, CallId{}));
  }
  std::sort(calls.begin(), calls.end());
  for (const CallId call : calls) Step(call, absl::OkStatus());
}

void Stock::Step(CallId call, const absl::Status& result) {
  const auto found = replies_.find(call);
  if (found == replies_.end()) return;
  Reply& reply = found->second;
  reply.status.Update(result);
  if (--reply.outstanding > 0) return;
  world_.Reply(call, reply.status.ok() ? Answer(Released{reply.bytes}) : reply.status);
  replies_.erase(found);
}

void Stock::AbortReplies(const absl::Status& status) {
  for (const auto& [call, reply] : replies_) world_.Reply(call, status);
  replies_.clear();
}

absl::Status UnhealthyError(const World& world, DeviceIndex device) {
  const Device& state = world.devices[device];
  return {state.hangs ? absl::StatusCode::kUnavailable : absl::StatusCode::kInternal,
          absl::StrFormat("device %d is unhealthy: %s", device, state.unhealthy)};
}

}  // namespace mb::core
