#pragma once

#include <optional>

#include "daemon/core/admission/waiter.h"
#include "daemon/core/explain/holder.h"

// Chooses whom to name as the cause of a wait.
namespace mb::core {

// The one job, or process outside any job, that is most in the way of a request.
struct Obstruction {
  enum Kind {
    kHolds,      // It has the most memory under the limit.
    kGuarantee,  // Its min is the largest claim under the limit, so freeing would not help.
    kLent,       // It has lent the room from its cache, and will need it back.
    kNeeds,      // It could be spilled, or has been, but could then never come back.
  };
  Kind kind = kHolds;
  Holder who;  // For the last two kinds, `bytes` is its working set.
  int32_t priority = 0;
};

// Whether the waiter gets no turn, since the busy job in its way has a higher priority.
inline bool IsOutranked(const Waiter& waiter, const std::optional<Obstruction>& obstruction) {
  return waiter.prospect == SpillProspect::kOnItsTurn && obstruction &&
         obstruction->kind == Obstruction::kHolds && obstruction->priority > waiter.priority;
}

// Nothing if the request does not lack room, or if nobody but its own job has any under the limit.
// It takes time in proportion to the clients under the limit.
std::optional<Obstruction> FindObstruction(const Waiter& waiter);

// For a request that fits but is queued, the process for which the room is kept. Its `bytes` are
// what it waits for, or zero if its turn has begun.
std::optional<Holder> FindAhead(const CoreState& state, const Waiter& waiter);

// The domain whose max is in the way, or null. A queued request may meet the one ahead of it in a
// domain that has room for both.
inline const Domain* DomainAtMax(const Waiter& waiter) {
  const Obstacle& obstacle = waiter.obstacle;
  const bool only_met =
      obstacle.blocker != nullptr && obstacle.blocker->obstacle.limit != obstacle.limit;
  return only_met ? nullptr : obstacle.limit->domain();
}

// Whether the request fits, but would leave too little room for declared peaks.
bool IsHeldForPeaks(const CoreState& state, const Waiter& waiter);

// Whether the request lacks room that the daemon cannot get for it, so that only the obstruction's
// owner or its end can help.
bool DependsOnHolder(const Waiter& waiter);

}  // namespace mb::core
