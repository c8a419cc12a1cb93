#include "daemon/core/recorder.h"

#include <algorithm>

namespace mb::core {

Event Recorder::About(EventKind kind, DeviceIndex device) const {
  return {.kind = kind,
          .device = device,
          .monotonic_ns = Duration(world_.now.time_since_epoch()).count(),
          .wall_ns = world_.clock.WallNanos()};
}

Event Recorder::About(EventKind kind, DeviceIndex device, const Domain& domain) const {
  Event event = About(kind, device);
  event.domain = domain.name;
  event.generation = domain.generation;
  const Account& account = domain.shares[device].account;
  event.held = account.held;
  if (kind == EventKind::kFailure) return event;
  event.enclosing_held.reserve(kMaxDomainDepth);
  for (const Account* level = account.parent; level != nullptr; level = level->parent) {
    event.enclosing_held.insert(event.enclosing_held.begin(), level->held);
  }
  return event;
}

Event Recorder::About(EventKind kind, const Stake& stake) const {
  const Client& client = *stake.client;
  Event event = About(kind, stake.device, *client.domain);
  event.pid = PeerOf(client).pid;
  event.uid = PeerOf(client).uid;
  event.client = client.id;
  return event;
}

void Recorder::Activity(EventKind kind, const Stake& stake, std::optional<Bytes> bytes,
                        std::optional<ChargeId> charge) {
  Event event = About(kind, stake);
  event.bytes = bytes;
  event.charge = charge;
  Activity(event);
}

void Recorder::Granted(const Stake& stake, Bytes bytes, ChargeId charge, Instant asked,
                       Instant admitted) {
  Event event = About(EventKind::kGrant, stake);
  event.bytes = bytes;
  event.charge = charge;
  if (admitted > asked) event.waited_ns = Duration(admitted - asked).count();
  event.grant_ns = Duration(world_.clock.Now() - admitted).count();
  Activity(event);
}

void Recorder::Eviction(const Client& client, const Peer& actor) {
  const bool anywhere = std::any_of(client.stakes.begin(), client.stakes.end(),
                                    [](const Stake& stake) { return stake.present; });
  for (const Stake& stake : client.stakes) {
    if (anywhere ? !stake.present : stake.device > 0) continue;
    Event event = About(EventKind::kEviction, stake);
    event.bytes = stake.account.held;
    event.actor_pid = actor.pid;
    event.actor_uid = actor.uid;
    Activity(event);
  }
}

FailureId Recorder::Failure(const Stake& stake, const FailureInfo& failure, bool has_callback,
                            Duration waited) {
  const FailureId id{world_.NextId()};
  Event event = About(EventKind::kFailure, stake);
  event.failure = failure;
  if (waited > Duration::zero()) event.waited_ns = waited.count();
  if (has_callback) {
    pending_.emplace(id, Pending{std::move(event), world_.now + world_.settings.timing.callback});
  } else {
    world_.effects.Record(RingKind::kFailures, event);
  }
  return id;
}

void Recorder::Resolve(const Client& client, FailureId id, std::optional<FailureAction> action,
                       std::optional<uint64_t> callback_generation) {
  const auto found = pending_.find(id);
  if (found == pending_.end() || found->second.event.client != client.id) return;
  Event& event = found->second.event;
  event.action = action;
  event.callback_generation = callback_generation;
  world_.effects.Record(RingKind::kFailures, event);
  pending_.erase(found);
}

void Recorder::Flush(const Client& client) {
  std::erase_if(pending_, [&](const auto& entry) {
    const Event& event = entry.second.event;
    if (event.client == client.id) world_.effects.Record(RingKind::kFailures, event);
    return event.client == client.id;
  });
}

void Recorder::FlushUntil(Instant time) {
  while (!pending_.empty() && pending_.begin()->second.due <= time) {
    world_.effects.Record(RingKind::kFailures, pending_.begin()->second.event);
    pending_.erase(pending_.begin());
  }
}

}  // namespace mb::core
