#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/core/admission/contention.h"
#include "daemon/core/admission/deadlock_detector.h"
#include "daemon/core/admission/obstacle_finder.h"
#include "daemon/core/admission/queue_margins.h"
#include "daemon/core/admission/waiter.h"
#include "daemon/core/memory/unmanaged_memory.h"
#include "daemon/core/reclaim/reclaimer.h"

namespace mb::core {

// Decides which requests for memory are granted, which wait and which are refused. Every request
// joins its device's queue: by priority, those of running jobs first, and then by place. After each
// event Settle() passes over the queues, so a request that fits leaves again within the event that
// brought it. What the remaining waiters lack goes to the Reclaimer. docs/admission.md states the
// rules. Cost: one pass over a device's waiters for each event, at the depth of the domain tree
// each. A bystander's grant or free costs only that depth, if QueueMargins shows that a pass would
// leave the waiters as they are.
class WaitQueue {
 public:
  // Takes the waiters that leave the queue. Neither method may add or remove a waiter.
  class Outcomes {
   public:
    virtual ~Outcomes() = default;
    virtual void Grant(Waiter& waiter) = 0;
    virtual void Refuse(Waiter& waiter) = 0;  // For `waiter.obstacle`.
  };

  // Puts a waiter's obstacle into words, for the records of its wait.
  using DescribeCause = std::string (*)(const CoreState& state, const Waiter& waiter);

  WaitQueue(CoreState& state, EventRecorder& recorder, Reclaimer& reclaimer,
            UnmanagedMemory& unmanaged, const SharedBufferTable& buffer_table,
            const PendingOpens& pending_opens, DescribeCause describe_cause);

  // The queue borrows a waiter until it is removed or passed to Outcomes.
  void Add(Waiter& waiter);
  void Remove(Waiter& waiter);
  // An operator changed limits or priorities, or somebody was suspended or resumed.
  void OnLimitsChanged();

  // The present event does no more than charge or credit `client`, add a request of its, or take
  // its answer to a Pressure notice. Without this call the event gets a pass.
  void OnEventOf(const Client& client);
  // Must follow every event. Afterwards each waiter's obstacle is the present one.
  void Settle(Outcomes& outcomes);
  Instant NextTick() const;

  // Whether the waiters' prospects have ever kept changing. That is a bug.
  bool failed_to_settle() const { return failed_to_settle_; }

  uint64_t passes(DeviceIndex device) const { return queues_[device].pass; }

  ObstacleFinder& obstacles() { return obstacles_; }
  const std::vector<Waiter*>& waiters(DeviceIndex device) const { return queues_[device].waiters; }

 private:
  struct Queue {
    std::vector<Waiter*> waiters;
    uint64_t pass = 1;
    Instant wake = kNever;
    bool could_spill = false;  // In the latest pass, so that a waiter may have a prospect.
    size_t replans_left = 0;   // In this call of Settle().
    bool changed = false;      // A waiter came or went in the latest pass.
    // While it has margins: `wake` as of the pass, and who was granted at the previous event.
    Instant wake_of_pass = kNever;
    const Account* granted = nullptr;
  };

  void Insert(Waiter& waiter);
  // Moves `newcomer_`, if there is one, into its queue.
  void InsertNewcomer();
  // Settles one device. `actor` is the client of OnEventOf(), or null.
  void Settle(DeviceIndex device, const Client* actor, Outcomes& outcomes);
  // Does what a pass would, for the actor alone. False, with nothing decided, if that is not
  // enough.
  bool SkipPass(const ClientDeviceState& actor, Outcomes& outcomes);
  // Decides each of the device's waiters once. Returns whether another pass is needed.
  bool Pass(DeviceIndex device, Outcomes& outcomes);
  // Gives what the waiters lack to the Reclaimer. Returns whether another pass is needed.
  bool Reclaim(DeviceIndex device, bool driver_is_full);
  // Takes in what spilling can do for the waiter. Returns whether another pass is needed.
  bool OnProspect(Waiter& waiter, const Demand& demand);
  void OnNewWaiter(Waiter& waiter, const Device& device);
  // Puts the obstacle into words again if it is of another sort than before.
  void NoteCause(Waiter& waiter) const;
  // Refuses one waiter whose deadline has passed, and returns whether there was one.
  bool RefuseExpired(DeviceIndex device, Outcomes& outcomes);
  bool MayYetFit(const Waiter& waiter) const;
  // Grants or refuses one deadlocked waiter. Returns whether the queues need another pass.
  bool BreakDeadlock(Outcomes& outcomes);
  // Works out anew which waiters drain their limits. Returns likewise.
  bool ReviewDrains();
  void OnWaiterLeft(const Waiter& waiter);

  CoreState& state_;
  EventRecorder& recorder_;
  Reclaimer& reclaimer_;
  UnmanagedMemory& unmanaged_;
  const DescribeCause describe_cause_;
  DeadlockDetector deadlock_detector_;
  std::vector<Queue> queues_;
  Instant review_at_ = kNever;
  uint64_t changes_ = 0;  // Waiters that came or went, or were suspended or resumed.
  uint64_t checked_version_ = 0;
  bool failed_to_settle_ = false;

  QueueMargins margins_;
  const Client* actor_ = nullptr;
  // The actor's request, until Settle(). One that is granted at once never joins a long queue.
  Waiter* newcomer_ = nullptr;

  // Of the pass under way.
  Contention contention_;
  ObstacleFinder obstacles_;
  std::vector<Waiter*> newcomers_;
  std::vector<Demand> demands_;
  std::vector<QueueMargins::Lack> lacks_;
  std::vector<LimitShortfall> shortfalls_;
};

}  // namespace mb::core
