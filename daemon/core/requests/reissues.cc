#include "daemon/core/requests/reissues.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"

namespace mb::core {

void Reissues::Repeat(CallId call, Client& client, std::vector<ChargeId> ids, Bytes added) {
  const DeviceIndex device = client.charges.at(ids.front()).device;
  const auto lacks_memory = [&](ChargeId id) {
    const MemoryOrigin origin = client.charges.at(id).origin;
    return origin == MemoryOrigin::kInherited || origin == MemoryOrigin::kReissuing;
  };
  if (!state_.devices[device].unhealthy.empty() &&
      std::any_of(ids.begin(), ids.end(), lacks_memory)) {
    return state_.Reply(call, UnhealthyError(state_, device));
  }
  Pending pending{call, {PeerOf(client).process, client.id}, std::move(ids), added, device};
  for (const ChargeId id : pending.ids) {
    Charge& charge = client.charges.at(id);
    if (charge.origin == MemoryOrigin::kInherited) {
      SetOrigin(state_, client.per_device[device], charge, MemoryOrigin::kReissuing);
      const OrderId order{state_.NextId()};
      orders_[order] = {client.id, id};
      state_.effects.Create(device, order, {{id, charge.size}}, charge.backing);
    }
    if (charge.origin != MemoryOrigin::kReissuing) continue;
    waiting_calls_.emplace(id, call);
    ++pending.orders_left;
  }
  if (pending.orders_left == 0) return state_.Reply(call, AnswerTo(pending));
  pending_.emplace(call, std::move(pending));
}

absl::Status Reissues::Reissue(CallId call, Client& client, const std::vector<ChargeId>& ids) {
  if (ids.empty() || ids.size() > kMaxSegmentsPerRequest) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the request lists %d segments; list from 1 to %d", ids.size(), kMaxSegmentsPerRequest));
  }
  for (const ChargeId id : ids) {
    MB_ASSIGN_OR_RETURN(const Charge* charge, Charges::Find(client, id));
    if (charge->kind != ChargeKind::kSegment) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%d is a reservation or a lazy segment, and has no memory to issue; leave it out",
          Raw(id)));
    }
    if (charge->device != client.charges.at(ids.front()).device) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "the segments %d and %d are on different devices; ask for each device's separately",
          Raw(ids.front()), Raw(id)));
    }
  }
  Repeat(call, client, ids, Bytes());
  return absl::OkStatus();
}

bool Reissues::OnCreated(OrderId order, const absl::Status& result) {
  const auto node = orders_.extract(order);
  if (node.empty()) return false;
  OnSegment(node.mapped(), result);
  while (const auto waiting = waiting_calls_.extract(node.mapped().segment)) {
    const auto pending = pending_.find(waiting.mapped());
    if (pending == pending_.end()) continue;  // It was abandoned.
    pending->second.failure.Update(result);
    if (--pending->second.orders_left > 0) continue;
    state_.Reply(pending->first, AnswerTo(pending->second));
    pending_.erase(pending);
  }
  return true;
}

void Reissues::OnSegment(const Order& order, const absl::Status& result) {
  // If the charge has ended meanwhile, its release follows the order.
  Client* client = clients_.WithId(order.client);
  if (client == nullptr || !client->charges.contains(order.segment)) return;
  Charge& charge = client->charges.at(order.segment);
  SetOrigin(state_, client->per_device[charge.device], charge,
            result.ok() ? MemoryOrigin::kReissued : MemoryOrigin::kInherited);
  if (absl::IsResourceExhausted(result)) segment_cache_.Empty(charge.device);
}

Answer Reissues::AnswerTo(const Pending& pending) const {
  const absl::StatusOr<Client*> client = clients_.Find(pending.caller);
  if (!client.ok()) return client.status();
  Grant grant{.added = pending.added};
  for (const ChargeId id : pending.ids) {
    const absl::StatusOr<Charge*> found = Charges::Find(**client, id);
    if (!found.ok()) return found.status();
    const Charge& charge = **found;
    if (!HasMemoryHere(charge) && charge.kind == ChargeKind::kSegment) {
      // The driver may still be taking back what the last daemon left, so that is worth a retry.
      const absl::Status& cause = pending.failure;
      return absl::Status(
          absl::IsResourceExhausted(cause) ? absl::StatusCode::kUnavailable
                                           : absl::StatusCode::kInternal,
          absl::StrFormat(
              "device %d could not allocate %s for segment %d again after a restart: %s",
              charge.device, FormatBytes(charge.size), Raw(id), cause.message()));
    }
    grant.device = charge.device;
    grant.charges.push_back({id, charge.size, charge.memory});
  }
  return grant;
}

void Reissues::AbandonAll(const absl::Status& why) {
  for (const auto& [call, pending] : std::exchange(pending_, {})) state_.Reply(call, why);
}

void Reissues::AbandonOn(DeviceIndex device) {
  std::erase_if(pending_, [&](const auto& entry) {
    if (entry.second.device == device) state_.Reply(entry.first, UnhealthyError(state_, device));
    return entry.second.device == device;
  });
}

}  // namespace mb::core
