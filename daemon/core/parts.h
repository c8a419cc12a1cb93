#pragma once

#include <utility>

#include "daemon/core/inspector.h"
#include "daemon/core/quotas.h"
#include "daemon/core/requests.h"
#include "daemon/core/scribe.h"

namespace mb::core {

// The inside of a Broker. Each part uses only those above it.
struct Parts {
  // Brackets one event: reads the clock before it. After it, settles the queues, journals the
  // changes and answers.
  class Step {
   public:
    explicit Step(Parts& parts) : parts_(parts) { parts.world.now = parts.world.clock.Now(); }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() {
      do {
        parts_.queue.Settle(parts_.grants);
      } while (parts_.grants.Requeue());
      parts_.domains.Sweep();
      parts_.scribe.Commit();
    }

   private:
    Parts& parts_;
  };

  Parts(Settings settings, const Clock& clock, Effects& effects)
      : world(std::move(settings), clock, effects) {}

  void OnLimitsChanged() {
    queue.OnLimitsChanged();
    reclaimer.OnLimitsChanged();
  }

  World world;
  Recorder recorder{world};
  Unmanaged unmanaged{world};
  Casebook casebook;
  Stock stock{world, recorder};
  Shelf shelf{world, recorder, stock};
  NameWaits name_waits;
  Reclaimer reclaimer{world, recorder, shelf};
  Domains domains{world, stock, shelf};
  Charges charges{world, recorder, stock, reclaimer};
  WaitQueue queue{world, recorder, stock, reclaimer, unmanaged, shelf, name_waits};
  Grants grants{world, recorder, stock, reclaimer, unmanaged, charges, queue, casebook};
  Sharing sharing{world, recorder, charges, shelf, name_waits};
  Clients clients{world, recorder, stock, reclaimer, unmanaged, domains, charges, grants, sharing};
  Reissues reissues{world, stock, clients};
  Requests requests{world, recorder, charges, grants, clients, reissues, casebook};
  Quotas quotas{domains, clients, shelf};
  Inspector inspector{world, domains, clients, queue, reclaimer, casebook};
  Scribe scribe{world, domains, clients, shelf};
  uint64_t run_id = 0;
  bool stopped = false;
};

}  // namespace mb::core
