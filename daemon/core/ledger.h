#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/clock.h"

namespace mb::core {

struct Burster;
struct Domain;
struct Stake;

// One node of a device's ledger. The device is the root, domains are below it, and each client is
// a leaf. Only Ledger changes the figures.
struct alignas(64) Account {
  Account* parent = nullptr;
  Bytes max = Bytes::Unlimited();       // Bounds `inner`. The root's is the device's capacity.
  Bytes held_max = Bytes::Unlimited();  // Bounds `held`. Only the root's differs from `max`.
  Bytes held;                           // The charges in this subtree.
  Bytes inner;                          // Its own charges plus its children's claims.
  Bytes claim;                          // max(min, inner).
  Bytes min;
  bool frozen = false;  // Itself or by an ancestor.

  // Reclaim's: whether any client below may be worth asking, by PressureKind, and the bytes that
  // those already asked may yet give.
  bool askable_idle = false;
  bool askable_callback = false;
  Bytes promised;

  // What the wait queue's latest pass found here. Stale unless `pass` is that pass.
  struct {
    uint64_t pass = 0;
    int32_t demand = -1;  // Its place among the limits that waiters lack.
    Bytes wanted;         // By the waiters in this subtree that lack memory.
  } mark;

  Domain* domain = nullptr;  // Null for the root and for clients.
  Stake* stake = nullptr;    // Set for clients.
  // Domains, and the clients that have asked for memory here, in no particular order.
  std::vector<Account*> children;
  size_t place = 0;  // Among its parent's children.

  Burster* burster = nullptr;  // Set if a peak was declared here.
  Bytes peak;
  uint32_t bursting = 0;  // Bursters in mid-burst in this subtree.
  Bytes largest_peak;     // No peak of theirs is larger.
  bool above_guarantee = false;

  Bytes peak_held;
  Bytes slack;         // Declared by the reservations in this subtree.
  Bytes peak_taken;    // Of held and cached bytes together.
  Bytes cached;        // Idle in the pools of this subtree. It yields to any grant, so is no claim.
  Bytes guarantees;    // The sum of its children's `guarantee`.
  Bytes guarantee;     // max(min, guarantees).
  Bytes shared;        // The shared buffers in this subtree.
  Bytes floors;        // Its own shared buffers plus its children's `floor`.
  Bytes floor;         // max(min, floors): its claim once every client below has freed everything.
  uint32_t users = 0;  // Clients in this subtree that have asked for memory here.
  uint32_t child_contexts = 0;  // The sum of its children's `contexts`.
  uint32_t contexts = 0;        // Guaranteed domains in this subtree with no process here yet.

  // A Trial's figures. Stale unless `stamp` is that trial's.
  struct {
    uint64_t stamp = 0;
    Bytes inner;
    bool fallen = false;
  } trial;

  bool IsWithin(const Account& ancestor) const {
    const Account* level = this;
    while (level != nullptr && level != &ancestor) level = level->parent;
    return level != nullptr;
  }
};

// The root of a device's ledger.
struct DeviceAccount : Account {
  Bytes budget;
  Bytes usable;                 // The total less unmanaged memory.
  Instant last_burst_change{};  // When any burster here last grew or shrank.
  Bytes context;                // Kept free for each guaranteed domain's first process.
};

inline DeviceAccount& RootOf(Account& account) {
  Account* root = &account;
  while (root->parent != nullptr) root = root->parent;
  return static_cast<DeviceAccount&>(*root);
}

// A job or client that declared a peak. It is in mid-burst while it holds more than its floor.
struct Burster {
  std::vector<Account*> accounts;  // One for each device that the peak applies on.
  uint32_t above = 0;              // How many of them are above their guarantee.
  uint32_t waiters = 0;
  size_t place = 0;   // In Ledger::bursting(), while in mid-burst.
  Instant changed{};  // When it last grew or shrank.
  Instant grew{};
  bool stuck = false;                // A safety test found that it could not finish.
  uint64_t stuck_before = 0;         // The latest test that found it stuck even without the grant.
  Bytes lacked_before;               // What it lacked then.
  Instant outranked_since = kNever;  // While it is stuck, and leaves the room to a nearer one.
};

// The innermost limit that has no room for a request. `limit` is null if the request fits.
struct Lack {
  Account* limit = nullptr;
  Bytes shortfall;
};

// Whether `size` more fits at `account` now.
inline Lack FindLack(Account& account, Bytes size) {
  Bytes rise = size;  // What reaches this level's `inner`; unused guarantees below absorb the rest.
  for (Account* level = &account; level != nullptr; level = level->parent) {
    Bytes shortfall = level->held + size - level->held_max;
    if (!rise.zero()) shortfall = std::max(shortfall, level->inner + rise - level->max);
    if (!shortfall.zero()) return {level, shortfall};
    rise -= level->claim - level->inner;
  }
  return {};
}

// Whether `size` would fit at `account` if nothing but the others' guarantees were taken, on a
// device with this much for its clients.
Lack FindLackAlone(Account& account, Bytes size, Bytes device_limit);

// The largest size that fits at `account` now.
Bytes RoomAt(const Account& account);

// The limit of `account` that does not move with unmanaged memory: its cap, or the device's budget.
Bytes ConfiguredMax(const Account& account);

// The tightest `max` on the path from `account`, else the budget.
Bytes CapOf(const Account& account);

// Keeps the accounts of every device consistent as charges and limits change.
class Ledger {
 public:
  void Charge(Account& account, Bytes size, Instant now);
  void Credit(Account& account, Bytes size, Instant now);
  // The same for a shared buffer, which is a domain's own and outlasts the burst that made it.
  void ChargeShared(Account& account, Bytes size, Instant now);
  void CreditShared(Account& account, Bytes size, Instant now);
  void SetLimits(Account& account, Bytes min, Bytes max);
  void SetBudget(DeviceAccount& root, Bytes budget);
  void SetUsable(DeviceAccount& root, Bytes usable);
  // Links an empty account to its parent, or unlinks it.
  static void Link(Account& account);
  static void Unlink(Account& account);
  // The same for a client, which also counts as a process on the device.
  void AddUser(Account& account);
  void RemoveUser(Account& account);

  // `account` must hold nothing yet.
  static void Declare(Burster& burster, Account& account, Bytes peak);
  static void AddCached(Account& account, Bytes size);
  static void RemoveCached(Account& account, Bytes size);
  static void ChangeSlack(Account& account, Bytes before, Bytes after);
  // Call once a charge has displaced the cached bytes that it had to.
  static void NotePeaks(Account& account);

  const std::vector<Burster*>& bursting() const { return bursting_; }

  // Changes with every change of the ledger.
  uint64_t version() const { return version_; }
  // A verdict that a request is unsafe holds until `epoch` changes, or `eased` has moved on by the
  // verdict's margin. `eased` counts the bytes of room ever gained, and wraps.
  uint64_t epoch() const { return epoch_; }
  uint64_t eased() const { return eased_; }

  uint64_t NextTrialStamp() { return ++trial_stamp_; }

 private:
  void Refresh(Account& account);
  void RefreshRoot(DeviceAccount& root);
  void RefreshBurster(Account& account);
  static void Touch(Account& account, Instant now);

  std::vector<Burster*> bursting_;
  uint64_t version_ = 0;
  uint64_t epoch_ = 0;
  uint64_t eased_ = 0;
  uint64_t trial_stamp_ = 0;
};

}  // namespace mb::core
