#include "daemon/core/ledger.h"

namespace mb::core {

Bytes ConfiguredMax(const Account& account) {
  return account.parent != nullptr ? account.max
                                   : static_cast<const DeviceAccount&>(account).budget;
}

Lack FindLackAlone(Account& account, Bytes size, Bytes device_limit) {
  Bytes least = size;  // The claim of the level below, were this its only charge.
  const Account* below = nullptr;
  for (Account* level = &account; level != nullptr; below = level, level = level->parent) {
    least += level->guarantees - (below != nullptr ? below->guarantee : Bytes());
    const Bytes limit = level->parent != nullptr ? level->max : device_limit;
    if (least > limit) return {level, least - limit};
    least = std::max(least, level->min);
  }
  return {};
}

Bytes RoomAt(const Account& account) {
  Bytes room = Bytes::Unlimited();
  Bytes unused;
  for (const Account* level = &account; level != nullptr; level = level->parent) {
    room = std::min({room, unused + (level->max - level->inner), level->held_max - level->held});
    unused += level->claim - level->inner;
  }
  return room;
}

Bytes CapOf(const Account& account) {
  Bytes cap = Bytes::Unlimited();
  for (const Account* level = &account; level != nullptr; level = level->parent) {
    cap = std::min(cap, ConfiguredMax(*level));
  }
  return cap;
}

void Ledger::Charge(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent) {
    level->held += size;
    Touch(*level, now);
    if (level->burster != nullptr) level->burster->grew = now;
  }
  account.inner += size;
  Refresh(account);
}

void Ledger::Credit(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent) {
    level->held -= size;
    Touch(*level, now);
  }
  account.inner -= size;
  eased_ += size.count();
  Refresh(account);
}

void Ledger::ChargeShared(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent) level->shared += size;
  account.floors += size;
  ++epoch_;
  Charge(account, size, now);
}

void Ledger::CreditShared(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent) level->shared -= size;
  account.floors -= size;
  Credit(account, size, now);
}

void Ledger::SetLimits(Account& account, Bytes min, Bytes max) {
  // The limits of an empty account without a guarantee, such as a new job's, bear on nobody.
  if (!account.claim.zero() || !min.zero()) ++epoch_;
  account.min = min;
  account.max = account.held_max = max;
  Refresh(account);
}

void Ledger::SetBudget(DeviceAccount& root, Bytes budget) {
  ++epoch_;
  root.budget = budget;
  Refresh(root);
}

void Ledger::SetUsable(DeviceAccount& root, Bytes usable) {
  if (root.usable == usable) return;
  root.usable = usable;
  Refresh(root);
}

void Ledger::Link(Account& account) {
  account.place = account.parent->children.size();
  account.parent->children.push_back(&account);
}

void Ledger::Unlink(Account& account) {
  std::vector<Account*>& siblings = account.parent->children;
  siblings[account.place] = siblings.back();
  siblings[account.place]->place = account.place;
  siblings.pop_back();
}

void Ledger::AddUser(Account& account) {
  Link(account);
  for (Account* level = &account; level != nullptr; level = level->parent) ++level->users;
  Refresh(account);
}

void Ledger::RemoveUser(Account& account) {
  Unlink(account);
  for (Account* level = &account; level != nullptr; level = level->parent) --level->users;
  Refresh(account);
}

void Ledger::Declare(Burster& burster, Account& account, Bytes peak) {
  account.burster = &burster;
  account.peak = peak;
  burster.accounts.push_back(&account);
  if (burster.above == 0) return;
  // It is in mid-burst on another device.
  for (Account* level = &account; level != nullptr; level = level->parent) {
    ++level->bursting;
    level->largest_peak = std::max(level->largest_peak, peak);
  }
}

void Ledger::AddCached(Account& account, Bytes size) {
  for (Account* level = &account; level != nullptr; level = level->parent) level->cached += size;
}

void Ledger::RemoveCached(Account& account, Bytes size) {
  for (Account* level = &account; level != nullptr; level = level->parent) level->cached -= size;
}

void Ledger::ChangeSlack(Account& account, Bytes before, Bytes after) {
  for (Account* level = &account; level != nullptr; level = level->parent) {
    level->slack = level->slack - before + after;
  }
}

void Ledger::NotePeaks(Account& account) {
  for (Account* level = &account; level != nullptr; level = level->parent) {
    level->peak_held = std::max(level->peak_held, level->held);
    level->peak_taken = std::max(level->peak_taken, level->held + level->cached);
  }
}

void Ledger::Touch(Account& account, Instant now) {
  if (account.burster != nullptr)
    account.burster->changed = RootOf(account).last_burst_change = now;
}

// Recomputes what each level from `account` up contributes to its parent.
void Ledger::Refresh(Account& account) {
  ++version_;
  for (Account* level = &account; level != nullptr; level = level->parent) {
    const Bytes claim = std::max(level->min, level->inner);
    const Bytes guarantee = std::max(level->min, level->guarantees);
    const Bytes floor = std::max(level->min, level->floors);
    const bool awaits_process = !level->min.zero() && level->users == 0;
    const uint32_t contexts = std::max(level->child_contexts, awaits_process ? 1U : 0U);
    if (Account* parent = level->parent) {
      parent->inner = parent->inner - level->claim + claim;
      parent->guarantees = parent->guarantees - level->guarantee + guarantee;
      parent->floors = parent->floors - level->floor + floor;
      parent->child_contexts = parent->child_contexts - level->contexts + contexts;
    }
    level->claim = claim;
    level->guarantee = guarantee;
    level->floor = floor;
    level->contexts = contexts;
    if (level->burster != nullptr) RefreshBurster(*level);
    if (level->parent == nullptr) RefreshRoot(static_cast<DeviceAccount&>(*level));
  }
}

void Ledger::RefreshRoot(DeviceAccount& root) {
  const Bytes capacity = std::min(root.budget, root.usable - root.context * root.contexts);
  eased_ += (capacity - root.max).count();
  root.max = capacity;
  root.held_max = std::min(root.budget, root.usable);
}

void Ledger::RefreshBurster(Account& account) {
  const bool above = account.inner > account.floor;
  if (above == account.above_guarantee) return;
  account.above_guarantee = above;
  Burster& burster = *account.burster;
  if (above ? burster.above++ > 0 : --burster.above > 0) return;

  for (Account* leaf : burster.accounts) {
    for (Account* level = leaf; level != nullptr; level = level->parent) {
      above ? ++level->bursting : --level->bursting;
      level->largest_peak =
          level->bursting > 0 ? std::max(level->largest_peak, leaf->peak) : Bytes();
    }
  }
  if (above) {
    burster.place = bursting_.size();
    bursting_.push_back(&burster);
    return;
  }
  bursting_[burster.place] = bursting_.back();
  bursting_[burster.place]->place = burster.place;
  bursting_.pop_back();
  if (burster.stuck) ++epoch_;
  burster.stuck = false;
}

}  // namespace mb::core
