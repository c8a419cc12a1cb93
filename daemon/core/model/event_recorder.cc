#include "daemon/core/model/event_recorder.h"

#include <algorithm>

namespace mb::core {
namespace {

constexpr Duration kFreeDelay = std::chrono::milliseconds(250);

}  // namespace

Event EventRecorder::MakeEvent(EventKind kind, DeviceIndex device) const {
  return {.kind = kind,
          .device = device,
          .monotonic_ns = Duration(state_.now.time_since_epoch()).count(),
          .wall_ns = state_.clock.WallNanos()};
}

Event EventRecorder::MakeEvent(EventKind kind, DeviceIndex device, const Domain& domain) const {
  Event event = MakeEvent(kind, device);
  event.domain = domain.name;
  event.generation = domain.generation;
  const Account& account = domain.per_device[device].account;
  event.held = account.held();
  if (kind == EventKind::kFailure) return event;
  event.enclosing_held.reserve(kMaxDomainDepth);
  for (const Account* level = account.parent(); level != nullptr; level = level->parent()) {
    event.enclosing_held.insert(event.enclosing_held.begin(), level->held());
  }
  return event;
}

Event EventRecorder::MakeEvent(EventKind kind, const ClientDeviceState& client_device) const {
  const Client& client = *client_device.client;
  Event event = MakeEvent(kind, client_device.device, *client.domain);
  event.pid = PeerOf(client).pid;
  event.uid = PeerOf(client).uid;
  event.client = client.id;
  return event;
}

void EventRecorder::WriteFrees() {
  for (const Event& free : frees_) state_.effects.Record(RingKind::kActivity, free);
  frees_.clear();
  frees_due_ = kNever;
}

std::vector<Event>::iterator EventRecorder::FindFree(ChargeId reservation) {
  return std::ranges::find_if(frees_,
                              [&](const Event& free) { return free.charge == reservation; });
}

void EventRecorder::Activity(const Event& event) {
  WriteFrees();
  state_.effects.Record(RingKind::kActivity, event);
}

void EventRecorder::Shrunk(const ClientDeviceState& client_device, Bytes by, ChargeId reservation) {
  if (const auto earlier = FindFree(reservation); earlier != frees_.end()) {
    by += earlier->bytes.value_or(Bytes());
    frees_.erase(earlier);
  }
  Event& free = frees_.emplace_back(MakeEvent(EventKind::kFree, client_device));
  free.bytes = by;
  free.charge = reservation;
  frees_due_ = std::min(frees_due_, state_.now + kFreeDelay);
}

void EventRecorder::Activity(EventKind kind, const ClientDeviceState& client_device,
                             std::optional<Bytes> bytes, std::optional<ChargeId> charge) {
  Event event = MakeEvent(kind, client_device);
  event.bytes = bytes;
  event.charge = charge;
  Activity(event);
}

void EventRecorder::Granted(const ClientDeviceState& client_device, Bytes bytes, ChargeId charge,
                            Instant asked, Instant admitted, const std::string& wait_cause) {
  if (const auto free = FindFree(charge);
      free != frees_.end() && admitted == asked && free->bytes < bytes) {
    bytes -= free->bytes.value_or(Bytes());
    frees_.erase(free);
  }
  Event event = MakeEvent(EventKind::kGrant, client_device);
  event.bytes = bytes;
  event.charge = charge;
  if (admitted > asked) {
    event.waited_ns = Duration(admitted - asked).count();
    event.wait_cause = wait_cause;
  }
  event.grant_ns = Duration(state_.clock.Now() - admitted).count();
  Activity(event);
}

void EventRecorder::WaitEnded(EventKind kind, const ClientDeviceState& client_device, Bytes bytes,
                              Instant asked, const std::string& wait_cause) {
  Event event = MakeEvent(kind, client_device);
  event.bytes = bytes;
  event.waited_ns = Duration(state_.now - asked).count();
  event.wait_cause = wait_cause;
  Activity(event);
}

void EventRecorder::Eviction(const Client& client, const Peer& actor) {
  const bool anywhere =
      std::any_of(client.per_device.begin(), client.per_device.end(),
                  [](const ClientDeviceState& client_device) { return client_device.present; });
  for (const ClientDeviceState& client_device : client.per_device) {
    if (anywhere ? !client_device.present : client_device.device > 0) continue;
    Event event = MakeEvent(EventKind::kEviction, client_device);
    event.bytes = client_device.account.held();
    event.actor_pid = actor.pid;
    event.actor_uid = actor.uid;
    Activity(event);
  }
}

FailureId EventRecorder::Failure(const ClientDeviceState& client_device, const FailureInfo& failure,
                                 bool has_callback, Duration waited) {
  const FailureId id{state_.NextId()};
  Event event = MakeEvent(EventKind::kFailure, client_device);
  event.failure = failure;
  if (waited > Duration::zero()) event.waited_ns = waited.count();
  if (has_callback) {
    pending_.emplace(id,
                     Pending{std::move(event), state_.now + state_.settings.timing.failure_report});
  } else {
    state_.effects.Record(RingKind::kFailures, event);
  }
  return id;
}

void EventRecorder::Resolve(const Client& client, FailureId id, std::optional<FailureAction> action,
                            std::optional<uint64_t> callback_generation) {
  const auto found = pending_.find(id);
  if (found == pending_.end() || found->second.event.client != client.id) return;
  Event& event = found->second.event;
  event.action = action;
  event.callback_generation = callback_generation;
  state_.effects.Record(RingKind::kFailures, event);
  pending_.erase(found);
}

void EventRecorder::Flush(const Client& client) {
  std::erase_if(pending_, [&](const auto& entry) {
    const Event& event = entry.second.event;
    if (event.client == client.id) state_.effects.Record(RingKind::kFailures, event);
    return event.client == client.id;
  });
}

void EventRecorder::FlushUntil(Instant time) {
  if (frees_due_ <= time) WriteFrees();
  while (!pending_.empty() && pending_.begin()->second.due <= time) {
    state_.effects.Record(RingKind::kFailures, pending_.begin()->second.event);
    pending_.erase(pending_.begin());
  }
}

}  // namespace mb::core
