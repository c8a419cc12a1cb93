#include "daemon/core/admission/bankers_check.h"

#include <utility>

namespace mb::core {
namespace {

// Whether the grant takes room under a limit that some burster in mid-burst is also under.
bool TakesRoomFromBursters(const Account& account, Bytes size) {
  for (const Account* level = &account; level != nullptr && !size.zero(); level = level->parent()) {
    if (level->bursts() > 0 && !level->max().unlimited()) return true;
    size -= level->claim() - level->inner_claims();
  }
  return false;
}

// Whether every limit over `account` still has room for any one peak. A grant there then hinders no
// burster, whatever the order.
bool LeavesRoomForAnyPeak(const LedgerOverlay& overlay, Account& account) {
  for (Account* level = &account; level != nullptr; level = level->parent()) {
    if (level->bursts() > 0 && overlay.InnerClaims(*level) + level->largest_peak() > level->max())
      return false;
  }
  return true;
}

bool HoldsUnder(const Burster& burster, const Account& limit) {
  return std::any_of(burster.accounts.begin(), burster.accounts.end(), [&](const Account* account) {
    return account->above_floor() && account->IsWithin(limit);
  });
}

// When the burster last made progress. One that is itself waiting has not stalled while others on
// its devices move, since it goes on when they do.
Instant LastChange(const Burster& burster) {
  Instant last = burster.changed;
  if (burster.waiters == 0) return last;
  for (Account* account : burster.accounts)
    last = std::max(last, RootOf(*account).last_burst_change());
  return last;
}

// Its room was taken from it for others to use, so none is kept for its peak.
bool IsSpilled(const Burster& burster) {
  return std::any_of(burster.accounts.begin(), burster.accounts.end(),
                     [](const Account* account) { return !account->spilled().zero(); });
}

bool IsOver(const Burster& burster, const Account* account) {
  while (account != nullptr && account->burster() != &burster) account = account->parent();
  return account != nullptr;
}

bool IsBystander(const Account* requester) {
  return requester != nullptr && BursterOver(*requester) == nullptr;
}

}  // namespace

Burster* BursterOver(const Account& account) {
  for (const Account* level = &account; level != nullptr; level = level->parent()) {
    if (level->burster() != nullptr) return level->burster();
  }
  return nullptr;
}

bool ContinuesBurst(const Account& account, Bytes size) {
  for (const Account* level = &account; level != nullptr; level = level->parent()) {
    if (level->burster() != nullptr && level->burster()->accounts_above_floor > 0 &&
        level->held() - level->slack() + size <= level->declared_peak()) {
      return true;
    }
  }
  return false;
}

BankersCheck::BankersCheck(Ledger& ledger)
    : ledger_(ledger), overlay_storage_(ledger), notes_(ledger.indexer()) {
  ledger_.SetBurstObserver(this);
}

BankersCheck::~BankersCheck() { ledger_.SetBurstObserver(nullptr); }

void BankersCheck::OnBurstEnded(const Burster& burster) {
  if (std::exchange(NotesOn(burster).stuck, false)) ++stuck_bursts_ended_;
}

std::optional<UnsafeVerdict> BankersCheck::Test(Account& account, Bytes size) {
  if (!TakesRoomFromBursters(account, size) || CanFinish(account, size)) return std::nullopt;
  const std::optional<UnsafeVerdict> verdict = TestWith(Bytes(), account, size);
  if (verdict || !IsWithinDeclaredPeak(account, size)) return verdict;
  const Bytes missing = FindMissingCapacity(RootOf(account));
  return missing.zero() ? std::nullopt : TestWith(missing, account, size);
}

std::optional<UnsafeVerdict> BankersCheck::TestWith(Bytes extra, Account& account, Bytes size) {
  const uint64_t test = ++tests_;
  LedgerOverlay before(overlay_storage_);
  before.RaiseMax(RootOf(account), extra);
  stuck_.clear();
  FinishAll(before, nullptr);
  for (const Burster* burster : stuck_) NotesOn(*burster).stuck_before = test;

  LedgerOverlay after(overlay_storage_);
  after.RaiseMax(RootOf(account), extra);
  if (FinishesAfter(after, account, size)) return std::nullopt;
  return MakeVerdict(after, account, test);
}

Bytes BankersCheck::FindMissingCapacity(const Account& root) {
  LedgerOverlay all_ended(overlay_storage_);
  for (const Burster* burster : ledger_.in_mid_burst()) all_ended.Finish(*burster);
  stuck_.assign(ledger_.in_mid_burst().begin(), ledger_.in_mid_burst().end());
  std::erase_if(stuck_, [&](const Burster* burster) {
    return IsSpilled(*burster) || all_ended.FindDeficitToFinish(*burster).limit != nullptr;
  });

  LedgerOverlay overlay(overlay_storage_);
  for (Bytes missing;;) {
    FinishStuck(overlay, nullptr);
    Bytes least = Bytes::Unlimited();
    for (const Burster* burster : stuck_) {
      const LimitDeficit deficit = overlay.FindDeficitToFinish(*burster);
      if (!burster->learned && deficit.limit == &root) least = std::min(least, deficit.shortfall);
    }
    if (least.unlimited()) return missing;
    overlay.RaiseMax(root, least);
    missing += least;
  }
}

bool BankersCheck::CanFinish(Account& account, Bytes size) {
  LedgerOverlay overlay(overlay_storage_);
  return FinishesAfter(overlay, account, size);
}

bool BankersCheck::FinishesAfter(LedgerOverlay& overlay, Account& account, Bytes size) {
  overlay.Raise(account, size);
  stuck_.clear();
  for (Account* level = &account; level != nullptr; level = level->parent()) {
    Burster* burster = level->burster();
    if (burster == nullptr) continue;
    if (overlay.InnerClaims(*level) <= std::max(level->floor(), level->resting())) return true;
    if (overlay.FindDeficitToFinish(*burster).limit == nullptr) return true;
    if (burster->accounts_above_floor == 0)
      stuck_.push_back(burster);  // The grant starts its burst.
  }
  return FinishAll(overlay, &account);
}

bool BankersCheck::StillHolds(const UnsafeVerdict& verdict, const Account& account,
                              Bytes size) const {
  return verdict.epoch == Epoch() &&
         ledger_.room_gained() - verdict.room_gained < verdict.margin.count() &&
         TakesRoomFromBursters(account, size);
}

bool BankersCheck::FinishAll(LedgerOverlay& overlay, Account* requester) {
  if (IsBystander(requester) && LeavesRoomForAnyPeak(overlay, *requester)) return true;
  for (const Burster* burster : ledger_.in_mid_burst()) {
    if (!IsSpilled(*burster) || IsOver(*burster, requester)) stuck_.push_back(burster);
  }
  return FinishStuck(overlay, requester);
}

bool BankersCheck::FinishStuck(LedgerOverlay& overlay, Account* requester) {
  const bool bystander = IsBystander(requester);
  for (size_t before = 0; before != stuck_.size();) {
    before = stuck_.size();
    size_t kept = 0;
    for (const Burster* burster : stuck_) {
      if (overlay.FindDeficitToFinish(*burster).limit != nullptr) {
        stuck_[kept++] = burster;
      } else if (IsOver(*burster, requester)) {
        return true;
      } else {
        overlay.Finish(*burster);
        if (bystander && LeavesRoomForAnyPeak(overlay, *requester)) return true;
      }
    }
    stuck_.resize(kept);
  }
  return false;
}

// The request waits for the bursters that its grant would block, and, if it would block its own
// burst, for those that hold the room for it.
std::optional<UnsafeVerdict> BankersCheck::MakeVerdict(LedgerOverlay& overlay,
                                                       const Account& account, uint64_t test) {
  UnsafeVerdict verdict{
      .margin = Bytes::Unlimited(), .epoch = Epoch(), .room_gained = ledger_.room_gained()};
  const Burster* own = BursterOver(account);
  const LimitDeficit own_deficit =
      own != nullptr ? overlay.FindDeficitToFinish(*own) : LimitDeficit{};
  const bool blocks_itself = own != nullptr && NotesOn(*own).stuck_before != test;
  for (const Burster* burster : stuck_) {
    const LimitDeficit deficit = overlay.FindDeficitToFinish(*burster);
    NotesOn(*burster).stuck = true;
    verdict.margin = std::min(verdict.margin, deficit.shortfall);
    if (IsOver(*burster, &account)) continue;
    if (NotesOn(*burster).stuck_before == test &&
        !(blocks_itself && HoldsUnder(*burster, *own_deficit.limit))) {
      continue;
    }
    if (verdict.deficit.limit == nullptr || deficit.shortfall < verdict.deficit.shortfall)
      verdict.deficit = deficit;
    verdict.last_change = std::max(verdict.last_change, LastChange(*burster));
  }
  if (verdict.deficit.limit == nullptr) return std::nullopt;
  if (own != nullptr) verdict.deficit = own_deficit;
  return verdict;
}

}  // namespace mb::core
