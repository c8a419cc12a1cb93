#pragma once

#include <optional>
#include <vector>

#include "daemon/core/ledger.h"
#include "daemon/core/trial.h"

namespace mb::core {

// Why a grant is unsafe, and for how long that verdict holds.
struct Danger {
  Lack lack;            // What the requester, or else the nearest burster, lacks to finish.
  Instant last_change;  // Of the bursters that the request waits for.
  Bytes margin;         // The least that would let any of them finish.
  uint64_t epoch = 0;   // The ledger's, at the verdict.
  uint64_t eased = 0;
};

// The innermost burster on the path from `account`, or null.
Burster* BursterOver(const Account& account);

// Whether a burster over `account` is in mid-burst, and stays within its peak with `size` more.
bool ContinuesBurst(const Account& account, Bytes size);

// The banker's test: after a grant, is there one order in which every burster can reach its peak
// and fall back, under every `max` and on every device? Holders without a peak are taken to stay.
//
// A grant is unsafe only if it makes things worse for somebody else, so a peak that is out of reach
// anyway holds up no other request. Bursters can also block each other already, as when the
// capacity has shrunk. What room is left is then for the one that lacks the least, though a
// burster waits for that no longer than the stall time in all.
class Safety {
 public:
  explicit Safety(Ledger& ledger) : ledger_(ledger) {}

  // `size` must fit at `account`. Nothing means safe.
  std::optional<Danger> Test(Account& account, Bytes size, Instant now);
  // Whether a burster over `account` could still reach its peak after the grant.
  bool CanFinish(Account& account, Bytes size);
  // Whether an earlier verdict on the same request stands, which is far cheaper than a test.
  bool StillHolds(const Danger& danger, const Account& account, Bytes size) const;

 private:
  // Lets bursters finish until none can, and leaves the others in `stuck_`. Returns true as soon as
  // the grant at `requester` is seen to hinder none of the rest.
  bool FinishAll(Trial& trial, Account* requester);
  bool FinishesAfter(Trial& trial, Account& account, Bytes size);
  // Marks the bursters that cannot finish as things stand. If the one over `account` is among them,
  // returns the one that lacks the least, of those that would finish without the others.
  const Burster* MarkStuck(const Account& account, uint64_t test);
  std::optional<Danger> Describe(Trial& trial, const Account& account, uint64_t test,
                                 const Burster* nearest, Instant outranked_since) const;

  Ledger& ledger_;
  std::vector<Burster*> stuck_;
};

}  // namespace mb::core
