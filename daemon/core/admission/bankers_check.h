#pragma once

#include <optional>
#include <vector>

#include "daemon/core/ledger/ledger.h"
#include "daemon/core/ledger/ledger_overlay.h"

// Deadlock avoidance: checks that a grant leaves every burster a way to finish. A burster is a job
// or client with a peak, declared or learned. Its burst is the time in which it grows towards that
// peak and frees the memory again.
namespace mb::core {

// BankersCheck's finding that a grant is unsafe, and how long that finding holds.
struct UnsafeVerdict {
  // What the requester's burst would lack to reach its peak. If the requester declared no peak,
  // what the burster that is nearest to its peak would lack.
  LimitDeficit deficit;
  Instant last_change;  // When a burster that the request waits for last grew or shrank.
  Bytes margin;         // The least extra room that would let any of those bursters finish.
  // Counters at the time of the verdict, for BankersCheck::StillHolds.
  uint64_t epoch = 0;
  uint64_t room_gained = 0;
};

// The innermost burster at or above `account`, or null.
Burster* BursterOver(const Account& account);

// Whether a burster over `account` is in mid-burst, and stays within its peak with `size` more.
bool ContinuesBurst(const Account& account, Bytes size);

// Avoids deadlocks among bursters, with the banker's algorithm. A grant is safe if, after it, there
// is an order in which every burster can reach its peak and then free everything, under every cap
// and on every device. Holders without a peak are assumed to keep what they have.
//
// A grant is unsafe only if it makes things worse for somebody else, so a peak that is out of reach
// anyway holds up no other request. But a new CUDA context can lower the capacity until bursts are
// all in each other's way. A grant towards a declared peak must then also be safe at the least
// capacity at which they would not be, so they go on in the same order.
class BankersCheck final : private Ledger::BurstObserver {
 public:
  explicit BankersCheck(Ledger& ledger);
  ~BankersCheck() override;

  // Returns nothing if granting `size` at `account` is safe. `size` must fit there.
  std::optional<UnsafeVerdict> Test(Account& account, Bytes size);
  // Whether a burster over `account` could still reach its peak after the grant.
  bool CanFinish(Account& account, Bytes size);
  // Whether an earlier verdict on the same request stands, which is far cheaper than a test. It
  // does until a limit changes, a stuck burst ends, or the ledger has gained the verdict's margin.
  bool StillHolds(const UnsafeVerdict& verdict, const Account& account, Bytes size) const;

 private:
  // What tests have found out about one burster.
  struct BursterNotes {
    bool stuck = false;         // Some verdict rests on its not being able to finish.
    uint64_t stuck_before = 0;  // The latest test that found it stuck even without the grant.
  };

  void OnBurstEnded(const Burster& burster) override;
  BursterNotes& NotesOn(const Burster& burster) { return notes_[*burster.accounts.front()]; }
  uint64_t Epoch() const { return ledger_.limits_version() + stuck_bursts_ended_; }

  // Test(), as if the device's capacity were higher by `extra`.
  std::optional<UnsafeVerdict> TestWith(Bytes extra, Account& account, Bytes size);
  // The least extra capacity with which every declared peak could be reached in some order. It
  // leaves out peaks that would be out of reach even if all other bursts had ended.
  Bytes FindMissingCapacity(const Account& root);
  // Lets bursters finish in `overlay` until none can, and leaves the others in `stuck_`. Returns
  // true as soon as the grant at `requester` is seen to hinder none of the rest.
  bool FinishAll(LedgerOverlay& overlay, Account* requester);
  // The same for those that are in `stuck_`.
  bool FinishStuck(LedgerOverlay& overlay, Account* requester);
  // Applies the grant to `overlay`, and returns whether it is seen to be safe.
  bool FinishesAfter(LedgerOverlay& overlay, Account& account, Bytes size);
  std::optional<UnsafeVerdict> MakeVerdict(LedgerOverlay& overlay, const Account& account,
                                           uint64_t test);

  Ledger& ledger_;
  LedgerOverlay::Storage overlay_storage_;
  AccountTable<BursterNotes> notes_;  // Under each burster's first account.
  std::vector<const Burster*> stuck_;
  uint64_t tests_ = 0;
  uint64_t stuck_bursts_ended_ = 0;
};

}  // namespace mb::core
