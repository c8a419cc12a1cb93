#include "daemon/core/deadlock.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "daemon/core/shared_buffer.h"
#include "daemon/core/trial.h"

namespace mb::core {
namespace {

// Job and client ids come from one counter, so a higher one is a younger holder.
uint64_t HolderOf(const Client& client) {
  return client.domain->job ? Raw(client.domain->id) : Raw(client.id);
}

uint64_t HolderOf(const Waiter& waiter) { return HolderOf(*waiter.stake->client); }

bool Lacks(const Waiter* waiter) { return waiter->obstacle.reason == FailureReason::kNoRoom; }

// Works out who is deadlocked, in one trial.
class Unwinding {
 public:
  Unwinding(World& world, const Shelf& shelf, const NameWaits& name_waits,
            const std::vector<Waiter*>& waiters)
      : trial_(world.ledger) {
    for (Waiter* waiter : waiters) {
      // One that waits for an operator's thaw or for a hung driver is no part of a deadlock.
      const FailureReason reason = waiter->obstacle.reason;
      if (reason == FailureReason::kFrozen || reason == FailureReason::kUnhealthy) continue;
      stuck_.push_back(waiter);
      ++holders_[HolderOf(*waiter)].waiters;
    }
    FollowNameWaits(shelf, name_waits);
    for (Device& device : world.devices) {
      for (Stake* stake : device.stakes) {
        if (stake->account.held.zero()) continue;
        const auto holder = holders_.find(LeaderOf(*stake->client));
        if (holder == holders_.end()) {
          trial_.Fall(stake->account);
        } else {
          holder->second.stakes.push_back(stake);
        }
      }
      for (const auto& [id, buffer] : device.buffers) {
        if (Yields(*buffer) && !buffer->sealed->charged.zero()) open_.push_back(buffer);
      }
    }
    do {
      std::erase_if(open_, [&](const SharedBuffer* buffer) { return Close(*buffer); });
    } while (std::erase_if(stuck_, [&](const Waiter* waiter) { return Proceed(*waiter); }) > 0);
    for (const Waiter* waiter : stuck_) {
      if (!Lacks(waiter) || waiter->obstacle.hopeless) continue;
      contended_.insert(LimitFor(*waiter));
      for (const Account* level = waiter->domain; level != nullptr; level = level->parent) {
        uint64_t& holder = lacking_inside_.emplace(level, HolderOf(*waiter)).first->second;
        if (holder != HolderOf(*waiter)) holder = kSeveral;
      }
    }
    if (contended_.empty()) stuck_.clear();
  }

  const std::vector<Waiter*>& stuck() const { return stuck_; }

  // Whether the waiter's holder has memory that somebody lacks: above its min under their limit, or
  // inside a guarantee that they share.
  bool HoldsContended(const Waiter& waiter) const {
    const uint64_t holder = HolderOf(waiter);
    for (const Stake* stake : holders_.at(holder).stakes) {
      if (IsContended(*stake->account.parent, holder)) return true;
    }
    const auto is_own = [&](const auto& use) { return LeaderOf(*use.second) == holder; };
    return std::any_of(open_.begin(), open_.end(), [&](const SharedBuffer* buffer) {
      return std::any_of(buffer->uses.begin(), buffer->uses.end(), is_own) &&
             IsContended(AccountOf(*buffer), holder);
    });
  }

 private:
  static constexpr uint64_t kSeveral = 0;

  struct Holder {
    size_t waiters = 0;
    std::vector<Stake*> stakes;
  };

  // One that waits for a shared buffer goes on only when its filler does, so what it has counts as
  // the filler's.
  void FollowNameWaits(const Shelf& shelf, const NameWaits& name_waits) {
    std::map<uint64_t, std::vector<uint64_t>> followers;  // By filler.
    for (const auto& [place, wait] : name_waits.all()) {
      if (const SharedBuffer* buffer = shelf.Find(wait.request, PeerOf(*wait.client))) {
        followers[HolderOf(*buffer->uses.begin()->second)].push_back(HolderOf(*wait.client));
      }
    }
    for (const auto& [leader, direct] : followers) {
      if (!holders_.contains(leader)) continue;
      for (std::vector<uint64_t> next = direct; !next.empty();) {
        const uint64_t follower = next.back();
        next.pop_back();
        if (holders_.contains(follower) || !leaders_.emplace(follower, leader).second) continue;
        if (const auto more = followers.find(follower); more != followers.end()) {
          next.insert(next.end(), more->second.begin(), more->second.end());
        }
      }
    }
  }

  uint64_t LeaderOf(const Client& client) const {
    const auto leader = leaders_.find(HolderOf(client));
    return leader == leaders_.end() ? HolderOf(client) : leader->second;
  }

  bool IsContended(Account& domain, uint64_t holder) const {
    for (Account* level = &domain; level != nullptr; level = level->parent) {
      if (contended_.contains(level)) return true;
      if (trial_.Inner(*level) > level->min) continue;
      const auto inside = lacking_inside_.find(level);
      return inside != lacking_inside_.end() && inside->second != holder;
    }
    return false;
  }

  const Account* LimitFor(const Waiter& waiter) {
    return trial_.FindLack(*waiter.account, waiter.total).limit;
  }

  // If none of those who have `buffer` open waits, lets them close it. An idle one is evicted.
  bool Close(const SharedBuffer& buffer) {
    for (const auto& [use, client] : buffer.uses) {
      const auto holder = holders_.find(LeaderOf(*client));
      if (holder != holders_.end() && holder->second.waiters > 0) return false;
    }
    trial_.Lower(AccountOf(buffer), buffer.sealed->charged);
    return true;
  }

  // If `waiter` would be granted, lets it go on, and its holder fall once it waits no more.
  bool Proceed(const Waiter& waiter) {
    const Obstacle& obstacle = waiter.obstacle;
    if (LimitFor(waiter) != nullptr) return false;
    const bool queued = obstacle.blocker != nullptr && !gone_.contains(obstacle.blocker);
    if (obstacle.safety || queued) {
      const Burster* burster = BursterOver(*waiter.account);
      const bool finishes =
          burster == nullptr || trial_.FindLackToFinish(*burster).limit == nullptr;
      if (!finishes || !(obstacle.safety || ContinuesBurst(*waiter.account, waiter.total)))
        return false;
    }
    gone_.insert(&waiter);
    Holder& holder = holders_.at(HolderOf(waiter));
    if (--holder.waiters == 0) {
      for (Stake* stake : holder.stakes) trial_.Fall(stake->account);
    }
    return true;
  }

  Trial trial_;
  std::vector<Waiter*> stuck_;
  std::vector<const SharedBuffer*> open_;  // Those whose room comes back with their last use.
  std::unordered_set<const Waiter*> gone_;
  std::unordered_map<uint64_t, Holder> holders_;    // Only those that wait.
  std::unordered_map<uint64_t, uint64_t> leaders_;  // For each that waits on one of those.
  std::unordered_set<const Account*> contended_;
  std::unordered_map<const Account*, uint64_t> lacking_inside_;  // The holder that does.
};

}  // namespace

void Deadlocks::Arm() {
  check_at_ = std::min(check_at_, world_.now + world_.settings.timing.deadlock / 10);
}

std::optional<Deadlocks::Cure> Deadlocks::Check(const std::vector<Waiter*>& waiters) {
  check_at_ = kNever;
  if (std::none_of(waiters.begin(), waiters.end(), Lacks)) {
    for (Waiter* waiter : waiters) waiter->deadlocked_since = kNever;
    return std::nullopt;
  }
  const Unwinding unwinding(world_, shelf_, name_waits_, waiters);

  // The stuck waiters are in the order of `waiters`.
  const Duration patience = world_.settings.timing.deadlock;
  auto stuck = unwinding.stuck().begin();
  for (Waiter* waiter : waiters) {
    const bool deadlocked = stuck != unwinding.stuck().end() && *stuck == waiter;
    waiter->deadlocked_since = deadlocked ? std::min(waiter->deadlocked_since, world_.now) : kNever;
    if (!deadlocked) continue;
    ++stuck;
    const Instant due = waiter->deadlocked_since + patience;
    if (due > world_.now) check_at_ = std::min(check_at_, due);
  }

  std::vector<Waiter*> candidates;
  for (Waiter* waiter : unwinding.stuck()) {
    if (waiter->deadlocked_since > world_.now - patience) continue;
    if (waiter->obstacle.reason == FailureReason::kQueued &&
        FindLack(*waiter->account, waiter->total).limit == nullptr) {
      return Cure{waiter, true};
    }
    if (Lacks(waiter) && unwinding.HoldsContended(*waiter)) candidates.push_back(waiter);
  }
  if (candidates.empty()) return std::nullopt;
  return Cure{ChooseVictim(candidates), false};
}

// The lowest priority, then the youngest holder, then its latest request. A framework answers one
// refusal by asking again, and a second by giving up what it can. If that was not enough, refusing
// it again would help nobody, so the others of its priority have their turn.
Waiter* Deadlocks::ChooseVictim(const std::vector<Waiter*>& candidates) {
  Instant oldest = kNever;
  for (const Waiter* waiter : candidates) oldest = std::min(oldest, waiter->arrival);
  std::erase_if(refusals_, [&](const auto& holder) { return holder.second.first < oldest; });

  const auto rank = [this](const Waiter* waiter) {
    const auto found = refusals_.find(HolderOf(*waiter));
    const int64_t turns = found == refusals_.end() ? 0 : found->second.requests / 2;
    return std::tuple(-int64_t{waiter->priority}, -turns, HolderOf(*waiter), waiter->arrival);
  };
  Waiter* victim =
      *std::max_element(candidates.begin(), candidates.end(),
                        [&](const Waiter* a, const Waiter* b) { return rank(a) < rank(b); });
  Refusals& refusals = refusals_.try_emplace(HolderOf(*victim), Refusals{world_.now}).first->second;
  if (std::exchange(refusals.last_arrival, victim->arrival) != victim->arrival) ++refusals.requests;
  return victim;
}

}  // namespace mb::core
