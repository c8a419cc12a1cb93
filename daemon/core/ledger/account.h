#pragma once

#include <cstdint>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/clock.h"
#include "daemon/core/ledger/account_indexer.h"

// The nodes of the ledger. Each device has a tree of accounts: the device is the root, domains and
// jobs are below it, and each client is a leaf.
namespace mb::core {

struct Burster;
struct ClientDeviceState;
struct Domain;

// How much memory one device, domain or client holds, and its limits. Only Ledger can change an
// account. An algorithm that needs data of its own about accounts keeps it in an AccountTable.
class alignas(64) Account {
 public:
  Account() = default;
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account() {
    if (indexer_ != nullptr) indexer_->Free(index_);
  }

  Account* parent() const { return parent_; }  // Null for the root.
  // Domains, and the clients that have asked for memory on this device, in no particular order.
  const std::vector<Account*>& children() const { return children_; }
  Domain* domain() const { return domain_; }  // Null for the root and for clients.
  ClientDeviceState* client_device() const { return client_device_; }  // Null unless a client's.
  uint32_t index() const { return index_; }  // The account's place in every AccountTable.

  bool IsWithin(const Account& ancestor) const {
    const Account* level = this;
    while (level != nullptr && level != &ancestor) level = level->parent_;
    return level != nullptr;
  }

  // Limits.
  Bytes min() const { return min_; }  // The guarantee that was set for this account.
  Bytes max() const { return max_; }  // Bounds inner_claims(). The root's is the device's capacity.
  Bytes held_max() const { return held_max_; }  // Bounds held(). Equals max() except at the root.
  bool frozen() const { return frozen_; }       // The domain or one of its ancestors is frozen.

  // Memory in use.
  Bytes held() const { return held_; }  // The charges in this subtree.
  // The account's own charges plus the claims of its children.
  Bytes inner_claims() const { return inner_claims_; }
  // What the account takes from its parent: max(min(), inner_claims()).
  Bytes claim() const { return claim_; }
  // Idle in the pools of this subtree. Cached bytes give way to any grant, so they are no claim.
  Bytes cached() const { return cached_; }
  Bytes shared() const { return shared_; }  // The shared buffers in this subtree.
  Bytes slack() const { return slack_; }    // Reserved in this subtree, but declared as unused.
  // Moved to the host from this subtree. It is no part of held(), and no claim.
  Bytes spilled() const { return spilled_; }
  // Emptied from caches in this subtree at the daemon's request, and not yet taken back.
  Bytes lent() const { return lent_; }
  Bytes peak_held() const { return peak_held_; }                // The highest held() so far.
  Bytes peak_with_cached() const { return peak_with_cached_; }  // Likewise held() + cached().

  // Memory that stays claimed when clients free theirs.
  Bytes child_guarantees() const { return child_guarantees_; }  // Their guarantee(), summed.
  Bytes guarantee() const { return guarantee_; }                // max(min(), child_guarantees()).
  // The account's own shared buffers plus the floor() of each child.
  Bytes inner_floors() const { return inner_floors_; }
  // The claim once every client below has freed everything: max(min(), inner_floors()).
  Bytes floor() const { return floor_; }

  // The clients in this subtree that have asked for memory on this device.
  uint32_t clients() const { return clients_; }
  // The guaranteed domains in this subtree that have no process on this device yet. The device
  // keeps room for one driver context for each. A device's figure may count the daemon's own too.
  uint32_t reserved_contexts() const { return reserved_contexts_; }

  // Peaks.
  Burster* burster() const { return burster_; }           // Null unless the account has a peak.
  Bytes declared_peak() const { return declared_peak_; }  // Or the learned one.
  bool has_declared_peak() const;
  Bytes resting() const { return resting_; }  // What a client with a learned peak falls back to.
  bool above_floor() const { return above_floor_; }  // Only kept for an account with a burster.
  uint32_t bursts() const { return bursts_; }        // The bursters in mid-burst in this subtree.
  Bytes largest_peak() const { return largest_peak_; }  // None of those has a larger peak.

 private:
  friend class Ledger;

  // Every pass of the wait queue reads these, so they share one cache line.
  Account* parent_ = nullptr;
  Bytes max_ = Bytes::Unlimited();
  Bytes held_max_ = Bytes::Unlimited();
  Bytes held_;
  Bytes inner_claims_;
  Bytes claim_;
  Bytes min_;
  uint32_t index_ = 0;
  bool frozen_ = false;
  bool above_floor_ = false;

  Burster* burster_ = nullptr;
  Bytes declared_peak_;
  Bytes largest_peak_;
  Bytes child_guarantees_;
  Bytes guarantee_;
  Bytes inner_floors_;
  Bytes floor_;
  Bytes shared_;

  Bytes cached_;
  Bytes slack_;
  Bytes spilled_;
  Bytes lent_;
  Bytes resting_;
  Bytes peak_held_;
  Bytes peak_with_cached_;
  uint32_t bursts_ = 0;
  uint32_t clients_ = 0;
  uint32_t child_contexts_ = 0;  // The sum of the children's `reserved_contexts_`.
  uint32_t reserved_contexts_ = 0;
  Domain* domain_ = nullptr;
  ClientDeviceState* client_device_ = nullptr;

  std::vector<Account*> children_;
  size_t place_ = 0;  // In the parent's `children_`.
  AccountIndexer* indexer_ = nullptr;
};

// The root of a device's tree of accounts.
class DeviceAccount : public Account {
 public:
  Bytes budget() const { return budget_; }  // The most that the daemon may hand out.
  Bytes usable() const { return usable_; }  // The device's total less its unmanaged memory.
  Bytes context_size() const { return context_size_; }  // Kept for each of reserved_contexts().
  // The room for reserved_contexts() and for the context of one more process.
  Bytes room_for_contexts_and_newcomer() const { return context_size_ * (reserved_contexts() + 1); }
  // When any burster on this device last grew or shrank.
  Instant last_burst_change() const { return last_burst_change_; }

 private:
  friend class Ledger;

  Bytes budget_;
  Bytes usable_;
  Bytes context_size_;
  bool reserves_daemon_context_ = false;
  Instant last_burst_change_{};
};

inline DeviceAccount& RootOf(Account& account) {
  Account* root = &account;
  while (root->parent() != nullptr) root = root->parent();
  return static_cast<DeviceAccount&>(*root);
}

// A job or client with a known peak: the most memory that it will hold at once. A burster is in
// mid-burst while it holds more than its floor on some device. Ledger keeps these fields.
struct Burster {
  bool learned = false;  // Nobody declared the peak. It is what a client held before it last lent.
  std::vector<Account*> accounts;  // One for each device that the peak applies on.
  uint32_t accounts_above_floor = 0;
  size_t place = 0;   // In Ledger::in_mid_burst(), while it is listed there.
  Instant changed{};  // When it last grew or shrank.
  Instant grew{};     // When it last grew.
  // Its requests that are in a wait queue. Unlike the other fields, WaitQueue keeps this count.
  uint32_t waiters = 0;
};

inline bool Account::has_declared_peak() const { return burster_ != nullptr && !burster_->learned; }

}  // namespace mb::core
