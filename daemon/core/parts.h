#pragma once

#include <utility>

#include "daemon/core/inspector.h"
#include "daemon/core/requests.h"

namespace mb::core {

// The inside of a Broker. Each part uses only those above it.
struct Parts {
  // Brackets one event: reads the clock before it, and settles the queues after it.
  class Step {
   public:
    explicit Step(Parts& parts) : parts_(parts) { parts.world.now = parts.world.clock.Now(); }
    Step(const Step&) = delete;
    Step& operator=(const Step&) = delete;
    ~Step() {
      do {
        parts_.queue.Settle(parts_.grants);
      } while (parts_.grants.Requeue());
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
  Requests requests{world, recorder, charges, grants, clients, casebook};
  Inspector inspector{world, domains, clients, queue, reclaimer, casebook};
  bool stopped = false;
};

}  // namespace mb::core
