#include "daemon/core/charges.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"

namespace mb::core {

void Charges::Take(Stake& stake, Bytes size) {
  world_.ledger.Charge(stake.account, size, world_.now);
  stock_.MakeRoom(stake.device, stake.account);
  stake.last_active = world_.now;
  reclaimer_.OnCharged(stake);
}

void Charges::GiveBack(Stake& stake, Bytes size) {
  world_.ledger.Credit(stake.account, size, world_.now);
  if (!reclaimer_.OnCredited(stake, size)) stake.last_active = world_.now;
}

void Charges::List(Stake& stake, ChargeId id, const Charge& charge) {
  Client& client = *stake.client;
  client.charges.emplace_hint(client.charges.end(), id, charge);
  world_.changes.charges.emplace_back(client.id, id);
  if (charge.kind == ChargeKind::kReservation) {
    stake.reserved += charge.size;
  } else {
    const bool mapped = charge.kind == ChargeKind::kSegment;
    if (mapped) ++stake.segments;
    if (!mapped) stake.lazy += charge.size;
    ShareOf(stake).pool.AddLive(charge.size, charge.requested, mapped);
  }
  NotePeak(stake);
}

void Charges::Fill(Stake& stake, Charge& charge, const GrantedCharge& with) {
  if (charge.kind == ChargeKind::kReservation) {
    charge.size += with.size;
    stake.reserved += with.size;
  } else {
    Pool& pool = ShareOf(stake).pool;
    pool.RemoveLive(charge.size, charge.requested, false);
    pool.AddLive(with.size, charge.requested, true);
    stake.lazy -= charge.size;
    ++stake.segments;
    charge.kind = ChargeKind::kSegment;
    charge.size = with.size;
    charge.memory = with.memory;
  }
  NotePeak(stake);
}

void Charges::NotePeak(Stake& stake) {
  stake.peak = std::max(stake.peak, stake.account.held + stake.lazy);
  stake.reserved_high = std::max(stake.reserved_high, stake.reserved);
  Ledger::NotePeaks(stake.account);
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
  world_.changes.charges.emplace_back(client.id, id);
  if (const auto grant = client.grants.find(charge.request);
      grant != client.grants.end() && --grant->second.live == 0) {
    client.grants.erase(grant);
    world_.KeepReceipt(client, charge.request, {Receipt::Kind::kUndone});
  }
  return charge;
}

Charge Charges::Surrender(Client& client, ChargeId segment) {
  const Charge charge = Extract(client, segment);
  Stake& stake = client.stakes[charge.device];
  ShareOf(stake).pool.RemoveLive(charge.size, charge.requested, true);
  --stake.segments;
  Charge leaving = charge;
  SetOrigin(world_, stake, leaving, Origin::kOwn);
  // Not GiveBack, since nobody who asked for memory gets any.
  world_.ledger.Credit(stake.account, charge.size, world_.now);
  return charge;
}

void Charges::End(Client& client, ChargeId id, Fate fate) {
  if (client.stranded.erase(id) > 0) {
    world_.changes.charges.emplace_back(client.id, id);
    return;
  }
  const Charge charge = Extract(client, id);
  Stake& stake = client.stakes[charge.device];
  Unlist(stake, charge, fate, true);
  if (charge.kind != ChargeKind::kLazySegment) {
    recorder_.Activity(EventKind::kFree, stake, charge.size, id);
  }
}

void Charges::Unlist(Stake& stake, Charge charge, Fate fate, bool may_defer) {
  Share& share = ShareOf(stake);
  if (charge.kind == ChargeKind::kReservation) {
    stake.reserved -= charge.size;
    Ledger::ChangeSlack(stake.account, charge.slack, Bytes());
    ++world_.devices[stake.device].returns;
    return GiveBack(stake, charge.size);
  }
  share.pool.RemoveLive(charge.size, charge.requested, charge.kind == ChargeKind::kSegment);
  if (charge.kind == ChargeKind::kLazySegment) {
    stake.lazy -= charge.size;
    return;
  }
  --stake.segments;
  if (charge.origin != Origin::kOwn) fate = Fate::kToDriver;
  SetOrigin(world_, stake, charge, Origin::kOwn);
  const IdleSegment segment{charge.memory, charge.size, PeerOf(*stake.client).uid, charge.backing};
  if (fate == Fate::kReusable && share.pool.on_hold() && may_defer) {
    share.pool.AddDeferred(charge.size);
    return share.deferred.push_back({&stake, segment});
  }
  GiveBack(stake, charge.size);
  if (fate == Fate::kReusable && !share.pool.on_hold()) {
    stock_.Put(*stake.client->domain, stake.device, segment);
  } else {
    stock_.Release(stake.device, charge.memory, charge.size);
  }
}

absl::Status Charges::Shrink(Client& client, ChargeId reservation, Bytes by,
                             std::optional<Bytes> slack) {
  if (const auto found = client.stranded.find(reservation);
      found != client.stranded.end() && found->second.kind == ChargeKind::kReservation) {
    found->second.size -= by;
    world_.changes.charges.emplace_back(client.id, reservation);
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
  Stake& stake = client.stakes[charge->device];
  charge->size -= by;
  SetSlack(client, reservation, slack.value_or(charge->slack));
  if (by.zero()) return absl::OkStatus();
  Unlist(stake, {.kind = ChargeKind::kReservation, .size = by}, Fate::kToDriver, false);
  recorder_.Activity(EventKind::kFree, stake, by, reservation);
  return absl::OkStatus();
}

void Charges::SetSlack(Client& client, ChargeId reservation, Bytes slack) {
  Charge& charge = client.charges.at(reservation);
  slack = std::min(slack, charge.size);
  Ledger::ChangeSlack(client.stakes[charge.device].account, std::exchange(charge.slack, slack),
                      slack);
  world_.changes.charges.emplace_back(client.id, reservation);
}

absl::StatusOr<HoldId> Charges::BeginHold(Client& client, DeviceIndex device) {
  if (client.holds.size() == kMaxHoldsPerClient) {
    return absl::OutOfRangeError(absl::StrFormat(
        "this client has its limit of %d reuse holds; end some first", kMaxHoldsPerClient));
  }
  MB_RETURN_IF_ERROR(world_.journal_problem);
  const HoldId hold{world_.NextId()};
  world_.changes.holds.emplace_back(client.id, hold);
  client.holds.emplace(hold, device);
  client.domain->shares[device].pool.BeginHold();
  return hold;
}

absl::Status Charges::EndHold(Client& client, HoldId hold) {
  const auto node = client.holds.extract(hold);
  if (node.empty()) {
    return absl::NotFoundError(absl::StrFormat(
        "this client has no reuse hold %d: it is another's, or has ended", Raw(hold)));
  }
  world_.changes.holds.emplace_back(client.id, hold);
  Share& share = client.domain->shares[node.mapped()];
  share.pool.EndHold();
  if (share.pool.on_hold()) return absl::OkStatus();
  for (const auto& [stake, segment] : std::exchange(share.deferred, {})) {
    share.pool.RemoveDeferred(segment.size);
    GiveBack(*stake, segment.size);
    stock_.Put(*client.domain, stake->device, segment);
    recorder_.Settled(*stake);
  }
  return absl::OkStatus();
}

void Charges::EndHolds(Client& client) {
  while (!client.holds.empty()) EndHold(client, client.holds.begin()->first).IgnoreError();
  for (Stake& stake : client.stakes) {
    Share& share = ShareOf(stake);
    std::erase_if(share.deferred, [&](const Deferred& deferred) {
      if (deferred.stake != &stake) return false;
      share.pool.RemoveDeferred(deferred.segment.size);
      GiveBack(stake, deferred.segment.size);
      stock_.Release(stake.device, deferred.segment.memory, deferred.segment.size);
      recorder_.Settled(stake);
      return true;
    });
  }
}

void Charges::EndAll(Client& client, Fate fate) {
  for (const auto& [id, charge] : std::exchange(client.charges, {})) {
    Unlist(client.stakes[charge.device], charge, fate, false);
  }
  client.grants.clear();
}

}  // namespace mb::core
