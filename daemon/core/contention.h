#pragma once

#include <optional>
#include <vector>

#include "daemon/core/reclaimer.h"
#include "daemon/core/waiter.h"

namespace mb::core {

// What the waiters seen so far in one pass of a queue lack, by limit, and whom they hold back.
// It marks the accounts on their paths with the number of the pass.
class Contention {
 public:
  void Begin(uint64_t pass);

  void Add(const Waiter& waiter, Instant now);
  // A request that passes waiters makes their shortfall larger.
  void AddGrant(const Waiter& waiter);

  // The earlier waiter that `waiter`, which fits, must queue behind.
  std::optional<Obstacle> FindBlocker(const Waiter& waiter, bool starts_burst) const;

  const std::vector<Demand>& demands() const { return demands_; }

 private:
  // Beside the Demand of the same index.
  struct Blockers {
    const Waiter* of_all = nullptr;     // Later requests under the limit queue behind it.
    const Waiter* of_bursts = nullptr;  // Only those that would start a burst do.
  };

  bool Lacked(const Account& level) const {
    return level.mark.pass == pass_ && level.mark.demand >= 0;
  }

  uint64_t pass_ = 0;
  std::vector<Demand> demands_;
  std::vector<Blockers> blockers_;
};

// Inline, since it runs for every waiter at every event.
inline void Contention::Add(const Waiter& waiter, Instant now) {
  const Obstacle& obstacle = waiter.obstacle;
  if (obstacle.shortfall.zero() || obstacle.hopeless) return;
  const Bytes total = waiter.total;
  for (Account* level = waiter.domain; level != nullptr; level = level->parent) {
    if (level->mark.pass != pass_) level->mark = {pass_, -1, Bytes()};
    level->mark.wanted += total;
  }
  int32_t& index = obstacle.limit->mark.demand;
  if (index < 0) {
    index = static_cast<int32_t>(demands_.size());
    demands_.emplace_back().limit = obstacle.limit;
    blockers_.emplace_back();
  }
  // The first waiter's shortfall has the room that is there taken off already.
  Demand& demand = demands_[index];
  demand.shortfall += demand.shortfall.zero() ? obstacle.shortfall : total;
  if (!obstacle.safety) demand.urgent += demand.urgent.zero() ? obstacle.shortfall : total;
  if (obstacle.reason == FailureReason::kDriver) return;
  demand.least = std::min(demand.least, obstacle.shortfall);
  if (obstacle.safety && waiter.danger)
    demand.least = std::min(demand.least, waiter.danger->margin);

  if (waiter.blocks_from > now) return;
  const Waiter*& blocker = obstacle.safety ? blockers_[index].of_bursts : blockers_[index].of_all;
  if (blocker == nullptr) blocker = &waiter;
}

}  // namespace mb::core
