#pragma once

#include <algorithm>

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
      bool at_floor = false;
    };

    AccountTable<Entry> entries_;
    uint64_t overlays_ = 0;
  };

  explicit LedgerOverlay(Storage& storage)
      : entries_(storage.entries_), number_(++storage.overlays_) {}

  // As if `size` were granted at `account`.
  void Raise(const Account& account, Bytes size) {
    for (const Account* level = &account; level != nullptr && !size.zero();
         level = level->parent()) {
      Bytes& inner = EntryOf(*level).inner_claims;
      const Bytes before = std::max(level->min(), inner);
      inner += size;
      size = std::max(level->min(), inner) - before;
    }
  }

  // As if `drop` were freed at `account`.
  void Lower(const Account& account, Bytes drop) {
    for (const Account* level = &account; level != nullptr && !drop.zero();
         level = level->parent()) {
      Storage::Entry& entry = EntryOf(*level);
      if (entry.at_floor) break;
      const Bytes before = std::max(level->min(), entry.inner_claims);
      entry.inner_claims -= drop;
      drop = before - std::max(level->min(), entry.inner_claims);
    }
  }

  // As if every client at or below `account` freed everything. Guarantees and shared buffers stay.
  void FallToFloor(const Account& account) {
    Storage::Entry& entry = EntryOf(account);
    Lower(account, entry.inner_claims - account.inner_floors());
    entry.at_floor = true;
  }

  // As if `burster` ended its burst on all of its devices.
  void Finish(const Burster& burster) {
    for (const Account* account : burster.accounts) FallToFloor(*account);
  }

  // Whether `size` more would fit at `account`.
  LimitDeficit FindDeficit(Account& account, Bytes size) const {
    for (Account* level = &account; level != nullptr && !size.zero(); level = level->parent()) {
      const Bytes inner = InnerClaims(*level);
      if (inner + size > level->max()) return {level, inner + size - level->max()};
      size -= level->min() - inner;
    }
    return {};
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
    return entry.overlay == number_ ? entry.inner_claims : account.inner_claims();
  }

 private:
  Storage::Entry& EntryOf(const Account& account) {
    Storage::Entry& entry = entries_[account];
    if (entry.overlay != number_) entry = {number_, account.inner_claims(), false};
    return entry;
  }

  AccountTable<Storage::Entry>& entries_;
  const uint64_t number_;
};

}  // namespace mb::core
