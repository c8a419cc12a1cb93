#pragma once

#include <algorithm>

#include "daemon/core/ledger.h"

namespace mb::core {

// How high a burst can go at the account where its peak was declared.
inline Bytes TopOf(const Account& account) { return std::min(account.peak, account.max); }

// A "what if" over the ledger's claims, which leaves the real figures alone. It costs only what it
// touches. One trial exists at a time, and the ledger must not change during it.
class Trial {
 public:
  explicit Trial(Ledger& ledger) : stamp_(ledger.NextTrialStamp()) {}

  // As if `size` were granted at `account`.
  void Raise(Account& account, Bytes size) {
    for (Account* level = &account; level != nullptr && !size.zero(); level = level->parent) {
      const Bytes before = Claim(*level);
      level->trial.inner += size;
      size = Claim(*level) - before;
    }
  }

  // As if everything below `account` fell back to its guarantee. Shared buffers stay.
  void Fall(Account& account) {
    Lower(account, Inner(account) - account.floors);
    account.trial.fallen = true;
  }

  // As if `drop` were freed at `account`.
  void Lower(Account& account, Bytes drop) {
    for (Account* level = &account; level != nullptr && !drop.zero(); level = level->parent) {
      const Bytes before = Claim(*level);
      if (level->trial.fallen) break;
      level->trial.inner -= drop;
      drop = before - Claim(*level);
    }
  }

  Lack FindLack(Account& account, Bytes size) {
    for (Account* level = &account; level != nullptr && !size.zero(); level = level->parent) {
      const Bytes inner = Inner(*level);
      if (inner + size > level->max) return {level, inner + size - level->max};
      size -= level->min - inner;
    }
    return {};
  }

  // What stops `burster` from reaching its peak on all of its devices.
  Lack FindLackToFinish(const Burster& burster) {
    for (Account* account : burster.accounts) {
      const Bytes need = TopOf(*account) - Inner(*account);
      if (const Lack lack = FindLack(*account, need); lack.limit != nullptr) return lack;
    }
    return {};
  }

  void Finish(const Burster& burster) {
    for (Account* account : burster.accounts) Fall(*account);
  }

  Bytes Inner(Account& account) const {
    if (account.trial.stamp != stamp_) account.trial = {stamp_, account.inner, false};
    return account.trial.inner;
  }

 private:
  Bytes Claim(Account& account) const { return std::max(account.min, Inner(account)); }

  uint64_t stamp_;
};

}  // namespace mb::core
