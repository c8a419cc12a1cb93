#pragma once

#include <map>
#include <optional>
#include <vector>

#include "daemon/core/name_waits.h"
#include "daemon/core/shelf.h"
#include "daemon/core/waiter.h"

namespace mb::core {

// Finds waiters that nothing but another waiter could ever make room for.
//
// A holder is a job, or a client outside any job, and it waits if any of its requests does. Every
// holder that does not wait is taken to fall to its min; a waiter that would then be granted stops
// waiting, and so on. Whoever is left is deadlocked.
class Deadlocks {
 public:
  // How to break a deadlock: grant `waiter`, which fits, or else refuse it.
  struct Cure {
    Waiter* waiter = nullptr;
    bool grant = false;
  };

  Deadlocks(World& world, const Shelf& shelf, const NameWaits& name_waits)
      : world_(world), shelf_(shelf), name_waits_(name_waits) {}

  // Changes with whatever a check reads, apart from the waiters themselves.
  uint64_t version() const {
    return world_.ledger.version() + shelf_.version() + name_waits_.version();
  }

  // Tells that the ledger or the queue changed while somebody lacks memory. Changes that come close
  // together share one check.
  void Arm();
  Instant NextTick() const { return check_at_; }

  // `waiters` are those of all devices. A cure is only for one whose deadlock has lasted.
  std::optional<Cure> Check(const std::vector<Waiter*>& waiters);

 private:
  // A holder's refusals that have not ended the longest present wait.
  struct Refusals {
    Instant first{};
    Instant last_arrival = kNever;  // The attempts of one request count once.
    uint32_t requests = 0;
  };

  Waiter* ChooseVictim(const std::vector<Waiter*>& candidates);

  std::map<uint64_t, Refusals> refusals_;  // By holder.
  World& world_;
  const Shelf& shelf_;
  const NameWaits& name_waits_;
  Instant check_at_ = kNever;
};

}  // namespace mb::core
