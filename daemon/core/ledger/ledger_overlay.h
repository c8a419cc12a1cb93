#pragma once

#include <algorithm>
#include <utility>

#include "daemon/core/ledger/account_table.h"
#include "daemon/core/ledger/ledger.h"

// A scratch view of the ledger (the accounts of who holds how much memory), on which an algorithm
// can try out grants and frees.
namespace mb::core {

// The most that a burst can hold at the account where its peak was declared.
inline Bytes BurstCeilingOf(const Account& account) {
  return std::min(account.declared_peak(), account.max());
}

// Answers "what if" questions about the ledger: it applies imagined grants and frees to a copy of
// the claims, and leaves the real figures alone. It copies only the accounts that it touches.
// The ledger must not change while an overlay is in use.
class LedgerOverlay {
 public:
  // Holds the copied figures. Each algorithm keeps one Storage and reuses it, so that making an
  // overlay costs nothing. A new overlay on a Storage ends the previous one.
  class Storage {
   public:
    explicit Storage(Ledger& ledger) : entries_(ledger.indexer()) {}

   private:
    friend class LedgerOverlay;
    struct Entry {
      uint64_t overlay = 0;  // The number of the overlay that the other fields belong to.
      Bytes inner_claims;
      Bytes min;
      Bytes max;
      bool at_floor = false;
    };

    AccountTable<Entry> entries_;
    uint64_t overlays_ = 0;
  };

  // With `Account::inner_floors` as `start`, it begins as if every client had freed everything.
  using Figure = Bytes (Account::*)() const;
  explicit LedgerOverlay(Storage& storage, Figure start = &Account::inner_claims)
      : entries_(storage.entries_), number_(++storage.overlays_), start_(start) {}

  // As if `size` were granted at `account`.
  void Raise(const Account& account, Bytes size) {
    for (const Account* level = &account; level != nullptr && !size.zero();
         level = level->parent()) {
      Storage::Entry& entry = EntryOf(*level);
      const Bytes before = std::max(entry.min, entry.inner_claims);
      entry.inner_claims += size;
      size = std::max(entry.min, entry.inner_claims) - before;
    }
  }

  // As if the limit of `account` were higher by `size`.
  void RaiseMax(const Account& account, Bytes size) { EntryOf(account).max += size; }

  // As if `drop` were freed at `account`.
  void Lower(const Account& account, Bytes drop) {
    for (const Account* level = &account; level != nullptr && !drop.zero();
         level = level->parent()) {
      Storage::Entry& entry = EntryOf(*level);
      if (entry.at_floor) break;
      const Bytes before = std::max(entry.min, entry.inner_claims);
      entry.inner_claims -= drop;
      drop = before - std::max(entry.min, entry.inner_claims);
    }
  }

  // As if every client at or below `account` freed everything. Guarantees and shared buffers stay.
  void FallToFloor(const Account& account) {
    Storage::Entry& entry = EntryOf(account);
    Lower(account, entry.inner_claims - account.inner_floors());
    entry.at_floor = true;
  }

  // As if a job's guarantee had ended with it.
  void DropMin(const Account& job) {
    Storage::Entry& entry = EntryOf(job);
    Lower(*job.parent(), std::exchange(entry.min, Bytes()) - entry.inner_claims);
  }
  void RestoreMin(const Account& job) {
    Storage::Entry& entry = EntryOf(job);
    const Bytes before = std::max(std::exchange(entry.min, job.min()), entry.inner_claims);
    Raise(*job.parent(), entry.min - before);
  }
  // As if `burster` ended its burst on all of its devices.
  void Finish(const Burster& burster) {
    for (const Account* account : burster.accounts) {
      burster.learned ? Lower(*account, InnerClaims(*account) - account->resting())
                      : FallToFloor(*account);
    }
  }

  // Whether `size` more would fit at `account`.
  LimitDeficit FindDeficit(Account& account, Bytes size) const {
    for (Account* level = &account; level != nullptr && !size.zero(); level = level->parent()) {
      const Bytes inner = InnerClaims(*level);
      if (const Bytes max = MaxOf(*level); inner + size > max) return {level, inner + size - max};
      size -= MinOf(*level) - inner;
    }
    return {};
  }
  // The largest size that would fit at `account`.
  Bytes RoomAt(const Account& account) const {
    Bytes room = Bytes::Unlimited();
    Bytes unused;
    for (const Account* level = &account; level != nullptr; level = level->parent()) {
      room = std::min(room, unused + (MaxOf(*level) - InnerClaims(*level)));
      unused += MinOf(*level) - InnerClaims(*level);
    }
    return room;
  }

  // What would stop `burster` from reaching its peak on all of its devices.
  LimitDeficit FindDeficitToFinish(const Burster& burster) const {
    for (Account* account : burster.accounts) {
      const Bytes need = BurstCeilingOf(*account) - InnerClaims(*account);
      if (const LimitDeficit deficit = FindDeficit(*account, need); deficit.limit != nullptr)
        return deficit;
    }
    return {};
  }

  // The imagined Account::inner_claims().
  Bytes InnerClaims(const Account& account) const {
    const Storage::Entry& entry = entries_[account];
    return entry.overlay == number_ ? entry.inner_claims : (account.*start_)();
  }

 private:
  Bytes MinOf(const Account& account) const {
    const Storage::Entry& entry = entries_[account];
    return entry.overlay == number_ ? entry.min : account.min();
  }
  Bytes MaxOf(const Account& account) const {
    const Storage::Entry& entry = entries_[account];
    return entry.overlay == number_ ? entry.max : account.max();
  }
  Storage::Entry& EntryOf(const Account& account) {
    Storage::Entry& entry = entries_[account];
    if (entry.overlay != number_) {
      entry = {number_, (account.*start_)(), account.min(), account.max(), false};
    }
    return entry;
  }

  AccountTable<Storage::Entry>& entries_;
  const uint64_t number_;
  const Figure start_;
};

}  // namespace mb::core
