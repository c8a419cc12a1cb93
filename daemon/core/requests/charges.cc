#include "daemon/core/requests/charges.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "daemon/core/admission/bankers_check.h"
#include "daemon/core/memory/allotment_limits.h"
#include "daemon/core/model/allotments.h"

namespace mb::core {

void Charges::JoinDevice(ClientDeviceState& client_device) {
  if (client_device.present) return;
  Device& device = state_.devices[client_device.device];
  client_device.present = true;
  client_device.present_since = state_.now;
  client_device.place = device.clients.size();
  device.clients.push_back(&client_device);
  state_.ledger.AddClientAccount(client_device.account);
  if (AllotmentOver(*client_device.client) != nullptr) {
    FitAllotments(state_, segment_cache_, client_device.device);
  }
  Process& process = *client_device.client->process;
  state_.changes.clients.push_back(client_device.client->id);
  if (process.devices.insert(client_device.device).second) {
    state_.changes.processes.push_back(process.peer.process);
    unmanaged_.OnNewProcess(client_device.device, process.peer.pid);
    segment_cache_.MakeRoom(client_device.device, device.account);
  }
}

void Charges::LeaveDevice(ClientDeviceState& client_device) {
  std::vector<ClientDeviceState*>& present = state_.devices[client_device.device].clients;
  present[client_device.place] = present.back();
  present[client_device.place]->place = client_device.place;
  present.pop_back();
  state_.ledger.RemoveClientAccount(client_device.account);
  if (AllotmentOver(*client_device.client) != nullptr) {
    FitAllotments(state_, segment_cache_, client_device.device);
  }
}

void Charges::Take(ClientDeviceState& client_device, Bytes size) {
  if (SizeOf(client_device).zero()) {
    client_device.reserved_since = client_device.turn.busy_since = state_.now;
  }
  state_.ledger.Charge(client_device.account, size, state_.now);
  segment_cache_.MakeRoom(client_device.device, client_device.account);
  client_device.last_active = state_.now;
  reclaimer_.OnCharged(client_device);
}

void Charges::GiveBack(ClientDeviceState& client_device, Bytes size) {
  state_.ledger.Credit(client_device.account, size, state_.now);
  reclaimer_.spills().OnCredited(client_device, size);
  OnFreed(client_device);
  if (!reclaimer_.pressure().OnCredited(client_device, size))
    client_device.last_active = state_.now;
}

void Charges::Register(ClientDeviceState& client_device, ChargeId id, const Charge& charge) {
  Client& client = *client_device.client;
  client.charges.emplace_hint(client.charges.end(), id, charge)->second.since = state_.now;
  state_.changes.charges.emplace_back(client.id, id);
  if (charge.kind == ChargeKind::kReservation) {
    client_device.reserved += charge.size;
  } else {
    const bool mapped = charge.kind == ChargeKind::kSegment;
    if (mapped) ++client_device.segments;
    if (!mapped) client_device.lazy += charge.size;
    DomainStateOf(client_device).pool.AddLive(charge.size, charge.requested, mapped);
  }
  NotePeak(client_device);
}

void Charges::Fill(ClientDeviceState& client_device, Charge& charge, const GrantedCharge& with) {
  if (charge.kind == ChargeKind::kReservation) {
    charge.size += with.size;
    client_device.reserved += with.size;
  } else {
    Pool& pool = DomainStateOf(client_device).pool;
    pool.RemoveLive(charge.size, charge.requested, false);
    pool.AddLive(with.size, charge.requested, true);
    client_device.lazy -= charge.size;
    ++client_device.segments;
    charge.kind = ChargeKind::kSegment;
    charge.size = with.size;
    charge.memory = with.memory;
  }
  NotePeak(client_device);
}

void Charges::NotePeak(ClientDeviceState& client_device) {
  client_device.peak =
      std::max(client_device.peak, client_device.account.held() + client_device.lazy);
  unmanaged_.OnReserved(client_device);
  Ledger::NotePeaks(client_device.account);
}

absl::StatusOr<Charge*> Charges::Find(Client& client, ChargeId id) {
  if (const auto found = client.charges.find(id); found != client.charges.end()) {
    return &found->second;
  }
  return absl::NotFoundError(absl::StrFormat(
      "this client has no segment or reservation %d: it is another's, or was freed already",
      Raw(id)));
}

Charge Charges::Extract(Client& client, ChargeId id) {
  const Charge charge = client.charges.extract(id).mapped();
  state_.changes.charges.emplace_back(client.id, id);
  if (const auto grant = client.grants.find(charge.request);
      grant != client.grants.end() && --grant->second.live == 0) {
    client.grants.erase(grant);
    state_.KeepReceipt(client, charge.request, {Receipt::Kind::kUndone});
  }
  return charge;
}

Charge Charges::TransferOut(Client& client, ChargeId segment) {
  const Charge charge = Extract(client, segment);
  ClientDeviceState& client_device = client.per_device[charge.device];
  DomainStateOf(client_device).pool.RemoveLive(charge.size, charge.requested, true);
  --client_device.segments;
  Charge leaving = charge;
  SetOrigin(state_, client_device, leaving, MemoryOrigin::kOwn);
  // Not GiveBack, since nobody who asked for memory gets any.
  state_.ledger.Credit(client_device.account, charge.size, state_.now);
  return charge;
}

void Charges::End(Client& client, ChargeId id, Disposal disposal) {
  if (client.absent_charges.erase(id) > 0) {
    state_.changes.charges.emplace_back(client.id, id);
    return;
  }
  const Charge charge = Extract(client, id);
  ClientDeviceState& client_device = client.per_device[charge.device];
  Unregister(client_device, charge, disposal, true);
  if (charge.kind != ChargeKind::kLazySegment) {
    recorder_.Activity(EventKind::kFree, client_device, charge.size, id);
  }
}

void Charges::Unregister(ClientDeviceState& client_device, Charge charge, Disposal disposal,
                         bool may_defer) {
  DomainDeviceState& domain_device = DomainStateOf(client_device);
  if (charge.kind == ChargeKind::kReservation) {
    client_device.reserved -= charge.size;
    Ledger::ChangeSlack(client_device.account, charge.slack, Bytes());
    ++state_.devices[client_device.device].driver_frees;
    return GiveBack(client_device, charge.size);
  }
  domain_device.pool.RemoveLive(charge.size, charge.requested, charge.kind == ChargeKind::kSegment);
  if (charge.kind == ChargeKind::kLazySegment) {
    client_device.lazy -= charge.size;
    return;
  }
  --client_device.segments;
  if (charge.origin != MemoryOrigin::kOwn) disposal = Disposal::kToDriver;
  SetOrigin(state_, client_device, charge, MemoryOrigin::kOwn);
  const IdleSegment segment{charge.memory, charge.size, PeerOf(*client_device.client).uid,
                            charge.backing};
  if (disposal == Disposal::kReusable && domain_device.pool.on_hold() && may_defer) {
    domain_device.pool.AddDeferred(charge.size);
    return domain_device.deferred.push_back({&client_device, segment});
  }
  GiveBack(client_device, charge.size);
  if (disposal == Disposal::kReusable && !domain_device.pool.on_hold()) {
    segment_cache_.Put(*client_device.client->domain, client_device.device, segment);
  } else {
    segment_cache_.Release(client_device.device, charge.memory, charge.size);
  }
}

absl::Status Charges::Shrink(Client& client, ChargeId reservation, Bytes by,
                             std::optional<Bytes> slack, std::optional<Bytes> lent) {
  if (const auto found = client.absent_charges.find(reservation);
      found != client.absent_charges.end() && found->second.kind == ChargeKind::kReservation) {
    found->second.size -= by;
    state_.changes.charges.emplace_back(client.id, reservation);
    return absl::OkStatus();
  }
  MB_ASSIGN_OR_RETURN(Charge * charge, Find(client, reservation));
  if (charge->kind != ChargeKind::kReservation) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d is a segment, and only a reservation can shrink; free it instead", Raw(reservation)));
  }
  if (by > charge->size) {
    return absl::InvalidArgumentError(
        absl::StrFormat("reservation %d has %s, so it cannot shrink by %s", Raw(reservation),
                        FormatBytes(charge->size), FormatBytes(by)));
  }
  ClientDeviceState& client_device = client.per_device[charge->device];
  const Bytes before = client_device.account.held() + client_device.account.spilled();
  charge->size -= by;
  SetSlack(client, reservation, slack.value_or(charge->slack));
  if (!by.zero()) {
    Unregister(client_device, {.kind = ChargeKind::kReservation, .size = by}, Disposal::kToDriver,
               false);
    // Only a program under `run` spills, or says what it has lent.
    if (lent || IsUnderWay(client_device.spill)) {
      recorder_.Shrunk(client_device, by, reservation);
    } else {
      recorder_.Activity(EventKind::kFree, client_device, by, reservation);
    }
  }
  if (lent > client_device.account.lent()) LearnPeak(client_device, before);
  if (lent) SetLent(client_device, *lent);
  return absl::OkStatus();
}

// A cache may be emptied in several steps, of which only the first shows the peak.
void Charges::LearnPeak(ClientDeviceState& client_device, Bytes size) {
  Account& account = client_device.account;
  const Burster* burster = BursterOver(account);
  if (burster != nullptr && !burster->learned) return;
  const bool is_new = std::exchange(client_device.grew_since_lending, false);
  state_.ledger.Learn(client_device.learned, account, is_new ? size : account.declared_peak());
}

void Charges::SetLent(ClientDeviceState& client_device, Bytes lent) {
  // No true figure is larger, and so no sum can overflow.
  const Bytes most = state_.devices[client_device.device].spec.total - SizeOf(client_device);
  lent = client_device.present ? std::min(lent, most) : Bytes();
  if (lent == client_device.account.lent()) return;
  state_.ledger.SetLent(client_device.account, lent);
  state_.changes.clients.push_back(client_device.client->id);
}

void Charges::SetSlack(Client& client, ChargeId reservation, Bytes slack) {
  Charge& charge = client.charges.at(reservation);
  slack = std::min(slack, charge.size);
  Ledger::ChangeSlack(client.per_device[charge.device].account, std::exchange(charge.slack, slack),
                      slack);
  state_.changes.charges.emplace_back(client.id, reservation);
}

absl::StatusOr<ReuseHoldId> Charges::BeginHold(Client& client, DeviceIndex device) {
  if (client.holds.size() == kMaxHoldsPerClient) {
    return absl::OutOfRangeError(absl::StrFormat(
        "this client has its limit of %d reuse holds; end some first", kMaxHoldsPerClient));
  }
  MB_RETURN_IF_ERROR(state_.journal_problem);
  const ReuseHoldId hold{state_.NextId()};
  state_.changes.holds.emplace_back(client.id, hold);
  client.holds.emplace(hold, device);
  client.domain->per_device[device].pool.BeginHold();
  return hold;
}

absl::Status Charges::EndHold(Client& client, ReuseHoldId hold) {
  const auto node = client.holds.extract(hold);
  if (node.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "this client has no reuse hold %d: it is another's, or has ended", Raw(hold)));
  }
  state_.changes.holds.emplace_back(client.id, hold);
  DomainDeviceState& domain_device = client.domain->per_device[node.mapped()];
  domain_device.pool.EndHold();
  if (domain_device.pool.on_hold()) return absl::OkStatus();
  for (const auto& [client_device, segment] : std::exchange(domain_device.deferred, {})) {
    domain_device.pool.RemoveDeferred(segment.size);
    GiveBack(*client_device, segment.size);
    segment_cache_.Put(*client.domain, client_device->device, segment);
    recorder_.HeldBytesFell(*client_device);
  }
  return absl::OkStatus();
}

void Charges::EndHolds(Client& client) {
  while (!client.holds.empty()) EndHold(client, client.holds.begin()->first).IgnoreError();
  for (ClientDeviceState& client_device : client.per_device) {
    DomainDeviceState& domain_device = DomainStateOf(client_device);
    std::erase_if(domain_device.deferred, [&](const Deferred& deferred) {
      if (deferred.client_device != &client_device) return false;
      domain_device.pool.RemoveDeferred(deferred.segment.size);
      GiveBack(client_device, deferred.segment.size);
      segment_cache_.Release(client_device.device, deferred.segment.memory, deferred.segment.size);
      recorder_.HeldBytesFell(client_device);
      return true;
    });
  }
}

void Charges::EndAll(Client& client, Disposal disposal) {
  for (const auto& [id, charge] : std::exchange(client.charges, {})) {
    Unregister(client.per_device[charge.device], charge, disposal, false);
  }
  client.grants.clear();
}

}  // namespace mb::core
