#include "daemon/core/ledger/ledger.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "daemon/core/ledger/fatal.h"

namespace mb::core {

Bytes ConfiguredMax(const Account& account) {
  return account.parent() != nullptr ? account.max()
                                     : static_cast<const DeviceAccount&>(account).budget();
}

LimitDeficit FindLackIfAlone(Account& account, Bytes size, Bytes device_limit) {
  Bytes least = size;  // The claim of the level below, were this its only charge.
  const Account* below = nullptr;
  for (Account* level = &account; level != nullptr; below = level, level = level->parent()) {
    least += level->child_guarantees() - (below != nullptr ? below->guarantee() : Bytes());
    const Bytes limit = level->parent() != nullptr ? level->max() : device_limit;
    if (least > limit) return {level, least - limit};
    least = std::max(least, level->min());
  }
  return {};
}

Bytes RoomAt(const Account& account) {
  Bytes room = Bytes::Unlimited();
  Bytes unused;
  for (const Account* level = &account; level != nullptr; level = level->parent()) {
    room = std::min(
        {room, unused + (level->max() - level->inner_claims()), level->held_max() - level->held()});
    unused += level->claim() - level->inner_claims();
  }
  return room;
}

Bytes CapOf(const Account& account) {
  Bytes cap = Bytes::Unlimited();
  for (const Account* level = &account; level != nullptr; level = level->parent()) {
    cap = std::min(cap, ConfiguredMax(*level));
  }
  return cap;
}

bool IsWithinDeclaredPeak(const Account& account, Bytes size) {
  for (const Account* level = &account; level != nullptr; level = level->parent()) {
    if (level->has_declared_peak() &&
        level->held() - level->slack() + level->spilled() + size <= level->declared_peak()) {
      return true;
    }
  }
  return false;
}

void AbortOnOverdraft(const Account& account, const char* name, Bytes figure, Bytes size) {
  const char* whose = account.parent() == nullptr   ? "a device"
                      : account.domain() != nullptr ? "a domain"
                                                    : "a client";
  AbortOnBrokenInvariant(
      absl::StrFormat("%d bytes were credited to the account of %s, whose '%s' is only %d bytes",
                      size.count(), whose, name, figure.count()));
}

void Ledger::Open(Account& account, Account* parent) {
  account.parent_ = parent;
  account.indexer_ = &indexer_;
  account.index_ = indexer_.Allocate();
}

void Ledger::OpenDevice(DeviceAccount& root, Bytes total, Bytes budget, Bytes context_size) {
  Open(root, nullptr);
  root.max_ = root.held_max_ = Bytes();
  root.budget_ = budget;
  root.context_size_ = context_size;
  SetUsable(root, total);
}

void Ledger::OpenDomain(Account& account, Account& parent, Domain& domain) {
  Open(account, &parent);
  account.domain_ = &domain;
  Link(account);
}

void Ledger::OpenClient(Account& account, Account& parent, ClientDeviceState& client_device) {
  Open(account, &parent);
  account.client_device_ = &client_device;
}

void Ledger::CloseDomain(Account& account) {
  SetLimits(account, Bytes(), Bytes());
  Unlink(account);
}

void Ledger::Charge(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    level->held_ += size;
    NoteBurstChange(*level, now);
    if (level->burster_ != nullptr) level->burster_->grew = now;
  }
  account.inner_claims_ += size;
  Refresh(account);
}

void Ledger::Credit(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    Deduct(*level, "held", level->held_, size);
    NoteBurstChange(*level, now);
  }
  Deduct(account, "inner_claims", account.inner_claims_, size);
  account.resting_ = std::min(account.resting_, account.held_);
  room_gained_ += size.count();
  Refresh(account);
}

void Ledger::ChargeShared(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent_) level->shared_ += size;
  account.inner_floors_ += size;
  ++limits_version_;
  Charge(account, size, now);
}

void Ledger::CreditShared(Account& account, Bytes size, Instant now) {
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    Deduct(*level, "shared", level->shared_, size);
  }
  Deduct(account, "inner_floors", account.inner_floors_, size);
  Credit(account, size, now);
}

void Ledger::SetLimits(Account& account, Bytes min, Bytes max) {
  // The limits of an empty account without a guarantee, such as a new job's, bear on nobody.
  if (!account.claim_.zero() || !min.zero()) ++limits_version_;
  account.min_ = min;
  account.max_ = account.held_max_ = max;
  Refresh(account);
}

void Ledger::SetBudget(DeviceAccount& root, Bytes budget) {
  ++limits_version_;
  root.budget_ = budget;
  Refresh(root);
}

void Ledger::SetUsable(DeviceAccount& root, Bytes usable) {
  if (root.usable_ == usable) return;
  root.usable_ = usable;
  Refresh(root);
}

void Ledger::ReserveDaemonContext(DeviceAccount& root, bool reserve) {
  if (std::exchange(root.reserves_daemon_context_, reserve) != reserve) Refresh(root);
}

void Ledger::SetFrozen(Account& account, bool frozen) {
  account.frozen_ = frozen || account.parent_->frozen_;
}

void Ledger::Link(Account& account) {
  account.place_ = account.parent_->children_.size();
  account.parent_->children_.push_back(&account);
}

void Ledger::Unlink(Account& account) {
  std::vector<Account*>& siblings = account.parent_->children_;
  siblings[account.place_] = siblings.back();
  siblings[account.place_]->place_ = account.place_;
  siblings.pop_back();
}

void Ledger::AddClientAccount(Account& account) {
  Link(account);
  for (Account* level = &account; level != nullptr; level = level->parent_) ++level->clients_;
  Refresh(account);
}

void Ledger::RemoveClientAccount(Account& account) {
  Unlink(account);
  for (Account* level = &account; level != nullptr; level = level->parent_) --level->clients_;
  Refresh(account);
}

void Ledger::Declare(Burster& burster, Account& account, Bytes peak) {
  account.burster_ = &burster;
  account.declared_peak_ = peak;
  burster.accounts.push_back(&account);
  if (burster.accounts_above_floor == 0) return;
  // It is in mid-burst on another device.
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    ++level->bursts_;
    level->largest_peak_ = std::max(level->largest_peak_, peak);
  }
}

void Ledger::Learn(Burster& burster, Account& client, Bytes peak) {
  client.resting_ = client.held_;
  if (client.burster_ == nullptr) Declare(burster, client, peak);
  RefreshBurster(client);
  client.declared_peak_ = peak;
}

void Ledger::AddCached(Account& account, Bytes size) {
  for (Account* level = &account; level != nullptr; level = level->parent_) level->cached_ += size;
}

void Ledger::RemoveCached(Account& account, Bytes size) {
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    Deduct(*level, "cached", level->cached_, size);
  }
}

void Ledger::ChangeSlack(Account& account, Bytes before, Bytes after) {
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    Deduct(*level, "slack", level->slack_, before);
    level->slack_ += after;
  }
}

void Ledger::SetSpilled(Account& client, Bytes spilled) {
  const Bytes before = client.spilled_;
  ++version_;
  if (before.zero() != spilled.zero()) ++limits_version_;
  for (Account* level = &client; level != nullptr; level = level->parent_) {
    Deduct(*level, "spilled", level->spilled_, before);
    level->spilled_ += spilled;
  }
}

void Ledger::SetLent(Account& client, Bytes lent) {
  const Bytes before = client.lent_;
  ++version_;
  for (Account* level = &client; level != nullptr; level = level->parent_) {
    Deduct(*level, "lent", level->lent_, before);
    level->lent_ += lent;
  }
}

void Ledger::NotePeaks(Account& account) {
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    level->peak_held_ = std::max(level->peak_held_, level->held_);
    level->peak_with_cached_ = std::max(level->peak_with_cached_, level->held_ + level->cached_);
  }
}

void Ledger::NoteBurstChange(Account& account, Instant now) {
  if (account.burster_ != nullptr)
    account.burster_->changed = RootOf(account).last_burst_change_ = now;
}

// Recomputes what each level from `account` up contributes to its parent.
void Ledger::Refresh(Account& account) {
  ++version_;
  for (Account* level = &account; level != nullptr; level = level->parent_) {
    const Bytes claim = std::max(level->min_, level->inner_claims_);
    const Bytes guarantee = std::max(level->min_, level->child_guarantees_);
    const Bytes floor = std::max(level->min_, level->inner_floors_);
    const bool awaits_process = !level->min_.zero() && level->clients_ == 0;
    const uint32_t contexts = std::max(level->child_contexts_, awaits_process ? 1U : 0U);
    if (Account* parent = level->parent_) {
      parent->inner_claims_ = parent->inner_claims_ - level->claim_ + claim;
      parent->child_guarantees_ = parent->child_guarantees_ - level->guarantee_ + guarantee;
      parent->inner_floors_ = parent->inner_floors_ - level->floor_ + floor;
      parent->child_contexts_ = parent->child_contexts_ - level->reserved_contexts_ + contexts;
    }
    level->claim_ = claim;
    level->guarantee_ = guarantee;
    level->floor_ = floor;
    level->reserved_contexts_ = contexts;
    if (level->burster_ != nullptr) RefreshBurster(*level);
    if (level->parent_ == nullptr) RefreshRoot(static_cast<DeviceAccount&>(*level));
  }
}

void Ledger::RefreshRoot(DeviceAccount& root) {
  root.reserved_contexts_ = root.child_contexts_ + (root.reserves_daemon_context_ ? 1 : 0);
  const Bytes capacity =
      std::min(root.budget_, root.usable_ - root.context_size_ * root.reserved_contexts_);
  room_gained_ += (capacity - root.max_).count();
  root.max_ = capacity;
  root.held_max_ = std::min(root.budget_, root.usable_);
}

void Ledger::RefreshBurster(Account& account) {
  const bool above = account.inner_claims_ > std::max(account.floor_, account.resting_);
  if (above == account.above_floor_) return;
  account.above_floor_ = above;
  Burster& burster = *account.burster_;
  if (above ? burster.accounts_above_floor++ > 0 : --burster.accounts_above_floor > 0) return;

  for (Account* leaf : burster.accounts) {
    for (Account* level = leaf; level != nullptr; level = level->parent_) {
      above ? ++level->bursts_ : --level->bursts_;
      level->largest_peak_ =
          level->bursts_ > 0 ? std::max(level->largest_peak_, leaf->declared_peak_) : Bytes();
    }
  }
  if (above) {
    burster.place = in_mid_burst_.size();
    in_mid_burst_.push_back(&burster);
    return;
  }
  in_mid_burst_[burster.place] = in_mid_burst_.back();
  in_mid_burst_[burster.place]->place = burster.place;
  in_mid_burst_.pop_back();
  if (burst_observer_ != nullptr) burst_observer_->OnBurstEnded(burster);
}

}  // namespace mb::core
