#include "daemon/core/reclaimer.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace mb::core {
namespace {

using State = Debt::State;

constexpr std::array kLadder = {PressureKind::kIdle, PressureKind::kCallback};
constexpr size_t kLoggedAsks = 64;

Debt& DebtOf(Stake& stake, PressureKind kind) { return stake.debts[Raw(kind) - 1]; }

bool Offers(const Client& client, PressureKind kind) {
  return kind == PressureKind::kIdle ? client.offer.idle : client.offer.callback;
}

bool& Askable(Account& account, PressureKind kind) {
  return kind == PressureKind::kIdle ? account.askable_idle : account.askable_callback;
}

void FlagPath(Stake& stake, PressureKind kind) {
  for (Account* level = &stake.account; level != nullptr; level = level->parent) {
    Askable(*level, kind) = true;
  }
}

void MakeAskable(Stake& stake, PressureKind kind) {
  DebtOf(stake, kind) = {};
  if (Offers(*stake.client, kind)) FlagPath(stake, kind);
}

void Unpromise(Stake& stake, Bytes size) {
  for (Account* level = &stake.account; level != nullptr; level = level->parent) {
    level->promised -= size;
  }
}

// What a domain could give without going below its guarantee. As much as its own waiters want may
// come from inside the guarantee, since it stays there.
Bytes AboveFloor(const Account& domain, uint64_t pass) {
  const Bytes wanted = domain.mark.pass == pass ? domain.mark.wanted : Bytes();
  return domain.inner + wanted - domain.promised - domain.min;
}

// How much `stake` could free for the benefit of `limit`.
Bytes Spare(const Stake& stake, const Account& limit, uint64_t pass) {
  Bytes spare = stake.account.held - stake.account.promised;
  for (const Account* level = stake.account.parent; level != &limit; level = level->parent) {
    spare = std::min(spare, AboveFloor(*level, pass));
  }
  return spare;
}

// Lists the clients below `limit` that may be asked, and clears the flag of each domain with none.
void Collect(Account& limit, PressureKind kind, uint64_t pass, std::vector<Stake*>& candidates) {
  const size_t before = candidates.size();
  for (Account* child : limit.children) {
    if (!Askable(*child, kind)) continue;
    if (Stake* stake = child->stake) {
      Askable(*child, kind) = DebtOf(*stake, kind).state == State::kAskable &&
                              Offers(*stake->client, kind) && child->held > child->promised;
      if (Askable(*child, kind)) candidates.push_back(stake);
    } else if (!AboveFloor(*child, pass).zero()) {
      Collect(*child, kind, pass, candidates);
    }
  }
  Askable(limit, kind) = candidates.size() > before;
}

auto OrderOf(const Stake& stake) {
  return std::tuple(stake.client->domain->settings.priority, stake.last_active, stake.client->id);
}

}  // namespace

Reclaimer::Reclaimer(World& world, Recorder& recorder, Shelf& shelf)
    : world_(world), recorder_(recorder), shelf_(shelf), devices_(world.devices.size()) {}

bool Reclaimer::Pursue(DeviceIndex device, const std::vector<Demand>& demands, uint64_t pass) {
  if (demands.empty()) Relieve(device);
  const auto leeway = [pass](const Account& domain) {
    return Shelf::Leeway{AboveFloor(domain, pass), domain.mark.pass == pass};
  };
  for (const Demand& demand : demands) {
    Account& limit = *demand.limit;
    if (limit.askable_idle) AskUntilCovered(limit, demand.shortfall, PressureKind::kIdle, pass);
    if (!limit.shared.zero() && !demand.least.unlimited()) {
      const Shelf::Victims victims = shelf_.ChooseVictims(device, limit, demand.least, leeway);
      if (WorthEvicting(victims, demand, pass)) {
        // What was asked for may yet spare them. The queue passes again when the answers come.
        if (!limit.promised.zero()) continue;
        for (SharedBuffer* victim : victims.buffers) shelf_.Evict(*victim);
        return true;
      }
    }
    if (limit.askable_callback)
      AskUntilCovered(limit, demand.urgent, PressureKind::kCallback, pass);
  }
  return false;
}

bool Reclaimer::WorthEvicting(const Shelf::Victims& victims, const Demand& demand, uint64_t pass) {
  if (victims.buffers.empty()) return false;
  if (victims.room >= demand.least) return true;
  if (demand.urgent.zero()) return false;
  std::vector<Stake*> candidates;
  Collect(*demand.limit, PressureKind::kCallback, pass, candidates);
  Bytes most = victims.room;
  for (const Stake* stake : candidates) most += Spare(*stake, *demand.limit, pass);
  return most >= demand.least;
}

bool Reclaimer::Pending(DeviceIndex device, const Account& limit) const {
  const std::vector<Open>& open = devices_[device].open;
  return std::any_of(open.begin(), open.end(),
                     [&](const Open& ask) { return ask.stake->account.IsWithin(limit); });
}

void Reclaimer::AskUntilCovered(Account& limit, Bytes shortfall, PressureKind kind, uint64_t pass) {
  if (limit.promised >= shortfall) return;

  std::vector<Stake*> candidates;
  Collect(limit, kind, pass, candidates);
  const auto later = [](const Stake* a, const Stake* b) { return OrderOf(*a) > OrderOf(*b); };
  std::make_heap(candidates.begin(), candidates.end(), later);
  while (!candidates.empty() && limit.promised < shortfall) {
    std::pop_heap(candidates.begin(), candidates.end(), later);
    Stake& stake = *candidates.back();
    candidates.pop_back();
    const Bytes size = std::min(Spare(stake, limit, pass), shortfall - limit.promised);
    if (!size.zero()) Ask(stake, kind, size);
  }
  Askable(limit, kind) = !candidates.empty();
}

void Reclaimer::Ask(Stake& stake, PressureKind kind, Bytes size) {
  const AskId id{world_.NextId()};
  DebtOf(stake, kind) = {State::kAsked, id, world_.now, size};
  for (Account* level = &stake.account; level != nullptr; level = level->parent) {
    level->promised += size;
  }
  Shortage& shortage = devices_[stake.device];
  shortage.open.push_back({&stake, kind});
  if (!std::exchange(stake.pressed, true)) shortage.pressed.push_back(&stake);
  if (shortage.log.size() == kLoggedAsks) shortage.log.pop_front();
  const Client& client = *stake.client;
  shortage.log.push_back(
      {id, PeerOf(client).pid, client.domain->name, kind, size, {}, false, world_.now});
  recorder_.Activity(EventKind::kAsk, stake, size);
  world_.effects.Notify(client.id, Pressure{id, stake.device, size, kind});
}

void Reclaimer::Close(Stake& stake, PressureKind kind, State state) {
  Debt& debt = DebtOf(stake, kind);
  if (debt.state == State::kAsked) {
    Unpromise(stake, debt.owed);
    // The promise kept this client's next rung, and its siblings, from being asked.
    for (const PressureKind rung : kLadder) FlagPath(stake, rung);
  }
  if (state != State::kOverdue) {
    std::erase_if(devices_[stake.device].open,
                  [&](const Open& ask) { return ask.stake == &stake && ask.kind == kind; });
  }
  debt.state = state;
  if (state == State::kAskable) MakeAskable(stake, kind);
}

void Reclaimer::Relieve(DeviceIndex device) {
  Shortage& shortage = devices_[device];
  for (Stake* stake : shortage.pressed) {
    stake->pressed = false;
    for (const PressureKind kind : kLadder) {
      Debt& debt = DebtOf(*stake, kind);
      if (debt.state == State::kSpent) MakeAskable(*stake, kind);
      // An answer that is still on its way tells nothing about the next shortage.
      if (debt.state == State::kAsked) Close(*stake, kind, State::kAskable);
    }
    world_.effects.Notify(stake->client->id, Relief{device});
  }
  shortage.pressed.clear();
  shortage.log.clear();
}

void Reclaimer::SetOffer(Client& client, Offer offer) {
  const Offer before = std::exchange(client.offer, offer);
  for (Stake& stake : client.stakes) {
    if (before.idle != offer.idle) Close(stake, PressureKind::kIdle, State::kAskable);
    if (before.callback != offer.callback) Close(stake, PressureKind::kCallback, State::kAskable);
  }
}

void Reclaimer::OnAnswer(Client& client, AskId ask) {
  for (Stake& stake : client.stakes) {
    for (const PressureKind kind : kLadder) {
      const Debt debt = DebtOf(stake, kind);
      if (debt.ask != ask || (debt.state != State::kAsked && debt.state != State::kOverdue))
        continue;
      if (AskRecord* record = RecordOf(stake, debt)) record->answered = true;
      recorder_.Activity(EventKind::kAnswer, stake, debt.given);
      Close(stake, kind, debt.owed.zero() || !stake.pressed ? State::kAskable : State::kSpent);
    }
  }
}

void Reclaimer::OnWaiter(Stake& stake) {
  if (DebtOf(stake, PressureKind::kIdle).state == State::kSpent) {
    MakeAskable(stake, PressureKind::kIdle);
  }
  const Duration interval = world_.settings.timing.reclaim;
  if (Shortage& shortage = devices_[stake.device]; shortage.next_renewal <= world_.now) {
    shortage.next_renewal = world_.now + interval;
    for (Stake* other : shortage.pressed) {
      const Debt& debt = DebtOf(*other, PressureKind::kCallback);
      if (debt.state == State::kSpent && debt.asked_at + interval <= world_.now) {
        MakeAskable(*other, PressureKind::kCallback);
      }
    }
  }
  // A waiter lowers the floor of each guaranteed domain that it is in.
  for (const Account* level = stake.account.parent; level != nullptr; level = level->parent) {
    if (level->min.zero()) continue;
    for (const PressureKind kind : kLadder) FlagPath(stake, kind);
    break;
  }
}

void Reclaimer::OnCharged(Stake& stake) {
  if (DebtOf(stake, PressureKind::kCallback).state == State::kSpent) {
    MakeAskable(stake, PressureKind::kCallback);
  }
  // The charge may lift a domain above its guarantee, and so free its other clients to give.
  bool guaranteed = false;
  for (const Account* level = stake.account.parent; level != nullptr; level = level->parent) {
    guaranteed |= !level->min.zero() && level->inner > level->min;
  }
  for (const PressureKind kind : kLadder) {
    if (guaranteed ||
        (Offers(*stake.client, kind) && DebtOf(stake, kind).state == State::kAskable)) {
      FlagPath(stake, kind);
    }
  }
}

bool Reclaimer::OnCredited(Stake& stake, Bytes size) {
  bool owed = false;
  for (const PressureKind kind : kLadder) {
    Debt& debt = DebtOf(stake, kind);
    if (debt.state == State::kAskable) continue;
    owed |= !debt.owed.zero();
    debt.given += size;
    if (AskRecord* record = RecordOf(stake, debt)) record->given = debt.given;
    if (debt.state == State::kAsked) Unpromise(stake, std::min(size, debt.owed));
    debt.owed -= size;
    if (debt.state == State::kSpent && debt.owed.zero()) MakeAskable(stake, kind);
  }
  return owed;
}

void Reclaimer::OnLimitsChanged() {
  for (Device& device : world_.devices) {
    for (Stake* stake : device.stakes) {
      for (const PressureKind kind : kLadder) FlagPath(*stake, kind);
    }
  }
}

void Reclaimer::Forget(Stake& stake) {
  for (const PressureKind kind : kLadder) Close(stake, kind, State::kSpent);
  if (std::exchange(stake.pressed, false)) std::erase(devices_[stake.device].pressed, &stake);
}

Instant Reclaimer::NextTick() const {
  const Timing& timing = world_.settings.timing;
  Instant next = kNever;
  for (const Shortage& shortage : devices_) {
    for (const Open& ask : shortage.open) {
      const Debt& debt = DebtOf(*ask.stake, ask.kind);
      const bool overdue = debt.state == State::kOverdue;
      next = std::min(next, debt.asked_at + (overdue ? timing.reclaim : timing.answer));
      if (!overdue) break;
    }
  }
  return next;
}

void Reclaimer::OnTick() {
  const Timing& timing = world_.settings.timing;
  for (Shortage& shortage : devices_) {
    std::erase_if(shortage.open, [&](const Open& ask) {
      const Debt& debt = DebtOf(*ask.stake, ask.kind);
      if (debt.state == State::kAsked && debt.asked_at + timing.answer <= world_.now) {
        recorder_.Activity(EventKind::kAnswer, *ask.stake, std::nullopt);
        Close(*ask.stake, ask.kind, State::kOverdue);
      }
      return debt.state == State::kOverdue && debt.asked_at + timing.reclaim <= world_.now;
    });
  }
}

AskRecord* Reclaimer::RecordOf(const Stake& stake, const Debt& debt) {
  std::deque<AskRecord>& log = devices_[stake.device].log;
  const auto found = std::lower_bound(log.begin(), log.end(), debt.ask,
                                      [](const AskRecord& ask, AskId id) { return ask.id < id; });
  return found != log.end() && found->id == debt.ask ? &*found : nullptr;
}

}  // namespace mb::core
