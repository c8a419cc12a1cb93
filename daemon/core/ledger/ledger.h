#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/clock.h"
#include "daemon/core/ledger/account.h"

// The ledger counts who holds how much memory on each device, in a tree of accounts, and tells
// whether more would fit. It makes no policy decision.
namespace mb::core {

// The innermost account whose limit has no room for a request, and by how many bytes. `limit` is
// null if the request fits.
struct LimitDeficit {
  Account* limit = nullptr;
  Bytes shortfall;
};

// Whether `size` more bytes fit at `account` now. It names the innermost limit that is short, or
// with `only` looks at that one alone.
inline LimitDeficit FindDeficit(Account& account, Bytes size, const Account* only = nullptr) {
  // How much this level's inner claims would rise. Unused guarantees below it absorb the rest.
  Bytes rise = size;
  for (Account* level = &account; level != nullptr; level = level->parent()) {
    Bytes shortfall = level->held() + size - level->held_max();
    if (!rise.zero()) shortfall = std::max(shortfall, level->inner_claims() + rise - level->max());
    if (!shortfall.zero() && (only == nullptr || level == only)) return {level, shortfall};
    rise -= level->claim() - level->inner_claims();
  }
  return {};
}

// Whether `size` would fit at `account` if nothing else were held, so that only the guarantees of
// others count. `device_limit` stands for the device's capacity.
LimitDeficit FindLackIfAlone(Account& account, Bytes size, Bytes device_limit);

// The largest size that fits at `account` now.
Bytes RoomAt(const Account& account);

// The limit of `account` that does not move with unmanaged memory: its cap, or the device's budget.
Bytes ConfiguredMax(const Account& account);

// The smallest ConfiguredMax() of `account` and its ancestors.
Bytes CapOf(const Account& account);

// Whether a peak was declared at or over `account`, and it stays within that with `size` more.
bool IsWithinDeclaredPeak(const Account& account, Bytes size);

// Subtracts `size` from `figure`, which is the sum called `name` of `account`. Subtracting more
// than is there means that something was credited twice, so it aborts the process.
[[noreturn, gnu::cold]] void AbortOnOverdraft(const Account& account, const char* name,
                                              Bytes figure, Bytes size);
inline void Deduct(const Account& account, const char* name, Bytes& figure, Bytes size) {
  if (size > figure) AbortOnOverdraft(account, name, figure, size);
  figure = Bytes(figure.count() - size.count());
}

// Makes every change to the accounts of all devices, and keeps their sums consistent. It checks no
// limit: callers use FindDeficit() first. Taking away more than an account has aborts the process.
// Ownership: callers own the accounts, and the ledger must outlive them.
class Ledger {
 public:
  // Is told when a burster has fallen back to its floor on every device.
  class BurstObserver {
   public:
    virtual ~BurstObserver() = default;
    virtual void OnBurstEnded(const Burster& burster) = 0;
  };

  // Every account is opened once, before any other use.
  void OpenDevice(DeviceAccount& root, Bytes total, Bytes budget, Bytes context_size);
  void OpenDomain(Account& account, Account& parent, Domain& domain);
  void OpenClient(Account& account, Account& parent, ClientDeviceState& client_device);
  // Takes an empty domain's account out of the tree.
  void CloseDomain(Account& account);
  // A client's account is among its parent's children only between these two calls. During that
  // time it counts as a process on the device.
  void AddClientAccount(Account& account);
  void RemoveClientAccount(Account& account);

  void Charge(Account& account, Bytes size, Instant now);
  void Credit(Account& account, Bytes size, Instant now);
  // The same for a shared buffer. It is charged to a domain and outlasts the burst that made it, so
  // it also raises the domain's floor.
  void ChargeShared(Account& account, Bytes size, Instant now);
  void CreditShared(Account& account, Bytes size, Instant now);
  static void AddCached(Account& account, Bytes size);
  static void RemoveCached(Account& account, Bytes size);
  static void ChangeSlack(Account& account, Bytes before, Bytes after);
  void SetSpilled(Account& client, Bytes spilled);
  void SetLent(Account& client, Bytes lent);
  // Updates the high-water marks. Call it once a charge has displaced the cached bytes in its way.
  static void NotePeaks(Account& account);

  void SetLimits(Account& account, Bytes min, Bytes max);
  void SetBudget(DeviceAccount& root, Bytes budget);
  void SetUsable(DeviceAccount& root, Bytes usable);
  void ReserveDaemonContext(DeviceAccount& root, bool reserve);
  // The account is frozen if `frozen` is set or its parent is frozen, so set parents first.
  static void SetFrozen(Account& account, bool frozen);
  // Declares the peak of `burster` on the device of `account`, which must hold nothing yet.
  static void Declare(Burster& burster, Account& account, Bytes peak);

  // The client's burst has ended at what it holds now, and the next is expected to reach `peak`.
  void Learn(Burster& burster, Account& client, Bytes peak);
  const std::vector<Burster*>& in_mid_burst() const { return in_mid_burst_; }
  // There is one observer at most. Null removes it.
  void SetBurstObserver(BurstObserver* observer) { burst_observer_ = observer; }

  // Three counters tell callers when a result that they have cached is out of date.
  // Rises with every change of a charge or a limit.
  uint64_t version() const { return version_; }
  // Rises when a limit or a budget is set, a shared buffer raises a floor, or a client is first
  // spilled or wholly restored.
  uint64_t limits_version() const { return limits_version_; }
  // All the bytes of room that credits and growing capacity have ever made. It wraps.
  uint64_t room_gained() const { return room_gained_; }

  // For making an AccountTable.
  AccountIndexer& indexer() { return indexer_; }

 private:
  void Open(Account& account, Account* parent);
  static void Link(Account& account);
  static void Unlink(Account& account);
  void Refresh(Account& account);
  void RefreshRoot(DeviceAccount& root);
  void RefreshBurster(Account& account);
  static void NoteBurstChange(Account& account, Instant now);

  AccountIndexer indexer_;
  std::vector<Burster*> in_mid_burst_;
  BurstObserver* burst_observer_ = nullptr;
  uint64_t version_ = 0;
  uint64_t limits_version_ = 0;
  uint64_t room_gained_ = 0;
};

}  // namespace mb::core
