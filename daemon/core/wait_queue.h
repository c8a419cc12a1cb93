#pragma once

#include <optional>
#include <vector>

#include "daemon/core/contention.h"
#include "daemon/core/deadlock.h"
#include "daemon/core/reclaimer.h"
#include "daemon/core/safety.h"
#include "daemon/core/stock.h"
#include "daemon/core/unmanaged.h"
#include "daemon/core/waiter.h"

namespace mb::core {

// Admission. Every request joins its device's queue, by priority and then by arrival, and Settle()
// decides each in that order; one that fits leaves again within the same event.
// Cost: one pass over a device's waiters for each event, at the depth of the domain tree each.
class WaitQueue {
 public:
  // Takes the waiters that leave the queue. Neither method may add or remove a waiter.
  class Outcomes {
   public:
    virtual ~Outcomes() = default;
    virtual void Grant(Waiter& waiter) = 0;
    virtual void Refuse(Waiter& waiter) = 0;  // For `waiter.obstacle`.
  };

  WaitQueue(World& world, Recorder& recorder, Stock& stock, Reclaimer& reclaimer,
            Unmanaged& unmanaged, const Shelf& shelf, const NameWaits& name_waits);

  // The queue borrows a waiter until it is removed or passed to Outcomes.
  void Add(Waiter& waiter);
  void Remove(Waiter& waiter);
  // An operator changed limits or priorities.
  void OnLimitsChanged();

  // Must follow every event. Afterwards each waiter's obstacle is the present one.
  void Settle(Outcomes& outcomes);
  Instant NextTick() const;

  // How much more than its total a waiter that is being granted may take without harm to others.
  // That is half of the spare room, so it shrinks near a limit, or all of it for a climbing burst.
  Bytes SpareFor(const Waiter& waiter);
  bool IsSafe(const Waiter& waiter, Bytes total) {
    return !safety_.Test(*waiter.account, total, world_.now);
  }

  const std::vector<Waiter*>& waiters(DeviceIndex device) const { return queues_[device].waiters; }

 private:
  struct Queue {
    std::vector<Waiter*> waiters;
    uint64_t pass = 1;
    Instant wake = kNever;
  };

  // Returns whether another pass is needed.
  bool Pass(DeviceIndex device, Outcomes& outcomes);
  // Sets `waiter.obstacle` and returns true, unless it can be granted.
  bool Obstruct(Waiter& waiter, const Device& device, Queue& queue);
  bool ObstructBinding(Waiter& waiter, const Device& device, Queue& queue);
  bool ObstructFitting(Waiter& waiter, const Device& device, Queue& queue);
  bool ObstructSafe(Waiter& waiter, Queue& queue);
  void Announce(Waiter& waiter, const Device& device);
  bool RefuseExpired(DeviceIndex device, Outcomes& outcomes);
  bool MayYetFit(const Waiter& waiter) const;
  // Applies one cure, if there is any. It may not be enough, so the check must run again.
  bool BreakDeadlock(Outcomes& outcomes);
  void Left(const Waiter& waiter);

  World& world_;
  Recorder& recorder_;
  Stock& stock_;
  Reclaimer& reclaimer_;
  Unmanaged& unmanaged_;
  Safety safety_;
  Deadlocks deadlocks_;
  std::vector<Queue> queues_;
  uint32_t limits_version_ = 1;
  uint64_t changes_ = 0;  // Waiters that came or went.
  uint64_t checked_state_ = 0;

  // Of the pass under way.
  Contention contention_;
  std::vector<Waiter*> newcomers_;
};

}  // namespace mb::core
