#include "daemon/core/safety.h"

#include <utility>

namespace mb::core {
namespace {

// Whether the grant takes room under a limit that some burster in mid-burst is also under.
bool TakesRoomFromBursters(const Account& account, Bytes size) {
  for (const Account* level = &account; level != nullptr && !size.zero(); level = level->parent) {
    if (level->bursting > 0 && !level->max.unlimited()) return true;
    size -= level->claim - level->inner;
  }
  return false;
}

// Whether every limit over `account` still has room for any one peak. A grant there then hinders no
// burster, whatever the order.
bool LeavesRoomForAnyPeak(const Trial& trial, Account& account) {
  for (Account* level = &account; level != nullptr; level = level->parent) {
    if (level->bursting > 0 && trial.Inner(*level) + level->largest_peak > level->max) return false;
  }
  return true;
}

bool HoldsUnder(const Burster& burster, const Account& limit) {
  return std::any_of(burster.accounts.begin(), burster.accounts.end(), [&](const Account* account) {
    return account->above_guarantee && account->IsWithin(limit);
  });
}

// A burster that is itself waiting has not settled: it goes on when others on its devices do.
Instant LastChange(const Burster& burster) {
  Instant last = burster.changed;
  if (burster.waiters == 0) return last;
  for (Account* account : burster.accounts)
    last = std::max(last, RootOf(*account).last_burst_change);
  return last;
}

bool IsOver(const Burster& burster, const Account* account) {
  while (account != nullptr && account->burster != &burster) account = account->parent;
  return account != nullptr;
}

}  // namespace

Burster* BursterOver(const Account& account) {
  for (const Account* level = &account; level != nullptr; level = level->parent) {
    if (level->burster != nullptr) return level->burster;
  }
  return nullptr;
}

bool ContinuesBurst(const Account& account, Bytes size) {
  for (const Account* level = &account; level != nullptr; level = level->parent) {
    if (level->burster != nullptr && level->burster->above > 0 &&
        level->held - level->slack + size <= level->peak) {
      return true;
    }
  }
  return false;
}

std::optional<Danger> Safety::Test(Account& account, Bytes size, Instant now) {
  Burster* own = BursterOver(account);
  const Instant outranked_since =
      own == nullptr ? now : std::min(now, std::exchange(own->outranked_since, kNever));
  if (!TakesRoomFromBursters(account, size) || CanFinish(account, size)) return std::nullopt;

  const uint64_t test = ledger_.NextTrialStamp();
  const Burster* nearest = MarkStuck(account, test);
  if (nearest != nullptr && nearest != own) own->outranked_since = outranked_since;
  Trial after(ledger_);
  FinishesAfter(after, account, size);
  return Describe(after, account, test, nearest, outranked_since);
}

const Burster* Safety::MarkStuck(const Account& account, uint64_t test) {
  Trial trial(ledger_);
  stuck_.clear();
  FinishAll(trial, nullptr);
  for (Burster* burster : stuck_) {
    burster->stuck_before = test;
    burster->lacked_before = trial.FindLackToFinish(*burster).shortfall;
  }
  const Burster* nearest = BursterOver(account);
  if (nearest == nullptr || nearest->stuck_before != test) return nullptr;
  for (const Burster* burster : stuck_) trial.Finish(*burster);
  for (const Burster* burster : stuck_) {
    if (burster->lacked_before < nearest->lacked_before &&
        trial.FindLackToFinish(*burster).limit == nullptr) {
      nearest = burster;
    }
  }
  return nearest;
}

bool Safety::CanFinish(Account& account, Bytes size) {
  Trial trial(ledger_);
  return FinishesAfter(trial, account, size);
}

bool Safety::FinishesAfter(Trial& trial, Account& account, Bytes size) {
  trial.Raise(account, size);
  stuck_.clear();
  for (Account* level = &account; level != nullptr; level = level->parent) {
    Burster* burster = level->burster;
    if (burster == nullptr) continue;
    if (trial.Inner(*level) <= level->floor) return true;
    if (trial.FindLackToFinish(*burster).limit == nullptr) return true;
    if (burster->above == 0) stuck_.push_back(burster);  // The grant starts its burst.
  }
  return FinishAll(trial, &account);
}

bool Safety::StillHolds(const Danger& danger, const Account& account, Bytes size) const {
  return danger.epoch == ledger_.epoch() &&
         ledger_.eased() - danger.eased < danger.margin.count() &&
         TakesRoomFromBursters(account, size);
}

bool Safety::FinishAll(Trial& trial, Account* requester) {
  const bool bystander = requester != nullptr && BursterOver(*requester) == nullptr;
  if (bystander && LeavesRoomForAnyPeak(trial, *requester)) return true;
  stuck_.insert(stuck_.end(), ledger_.bursting().begin(), ledger_.bursting().end());
  for (size_t before = 0; before != stuck_.size();) {
    before = stuck_.size();
    size_t kept = 0;
    for (Burster* burster : stuck_) {
      if (trial.FindLackToFinish(*burster).limit != nullptr) {
        stuck_[kept++] = burster;
      } else if (IsOver(*burster, requester)) {
        return true;
      } else {
        trial.Finish(*burster);
        if (bystander && LeavesRoomForAnyPeak(trial, *requester)) return true;
      }
    }
    stuck_.resize(kept);
  }
  return false;
}

// The request waits for the bursters that its grant would block, and, if it would block its own
// burst, for those that hold the room for it.
std::optional<Danger> Safety::Describe(Trial& trial, const Account& account, uint64_t test,
                                       const Burster* nearest, Instant outranked_since) const {
  Danger danger{.margin = Bytes::Unlimited(), .epoch = ledger_.epoch(), .eased = ledger_.eased()};
  const Burster* own = BursterOver(account);
  const Lack own_lack = own != nullptr ? trial.FindLackToFinish(*own) : Lack{};
  const bool blocks_itself = own != nullptr && own->stuck_before != test;
  for (Burster* burster : stuck_) {
    const Lack lack = trial.FindLackToFinish(*burster);
    burster->stuck = true;
    danger.margin = std::min(danger.margin, lack.shortfall);
    if (IsOver(*burster, &account)) continue;
    Instant last_change = LastChange(*burster);
    if (burster == nearest && lack.shortfall > burster->lacked_before) {
      last_change = std::min(last_change, outranked_since);
      danger.margin = std::min(danger.margin, own->lacked_before - burster->lacked_before);
    } else if (burster->stuck_before == test &&
               !(blocks_itself && HoldsUnder(*burster, *own_lack.limit))) {
      continue;
    }
    if (danger.lack.limit == nullptr || lack.shortfall < danger.lack.shortfall) danger.lack = lack;
    danger.last_change = std::max(danger.last_change, last_change);
  }
  if (danger.lack.limit == nullptr) return std::nullopt;
  if (own != nullptr) danger.lack = own_lack;
  return danger;
}

}  // namespace mb::core
