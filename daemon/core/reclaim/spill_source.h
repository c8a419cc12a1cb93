#pragma once

#include <vector>

#include "daemon/core/reclaim/pressure_tracker.h"
#include "daemon/core/reclaim/reclaim_source.h"
#include "daemon/core/reclaim/spill_tracker.h"

namespace mb::core {

// Reclaims memory that idle processes are keeping data in, by having them move it to the host.
//
// It goes through the waiters in the order of the queue, and asks for what one lacks only if all of
// that can be had. It takes from processes that do not wait, lowest priority and longest idle
// first. Then it takes from waiting ones that are not being served themselves, if they are partly
// spilled already or in a deadlock. It sets the SpillProspect of each waiter as it goes.
// Cost: for each waiter that lacks room, one pass over the device's clients that can spill.
class SpillSource final : public ReclaimSource {
 public:
  SpillSource(const CoreState& state, SpillTracker& spills, const PressureTracker& pressure)
      : state_(state), spills_(spills), pressure_(pressure) {}

  // Spilled bytes count against a job's max, so spilling makes no room under that.
  bool MayGive(const Shortage& shortage, const LimitShortfall& shortfall) const override {
    const Domain* domain = shortfall.limit->domain();
    return !shortage.demands.empty() && (domain == nullptr || !domain->job);
  }
  Bytes Available(const Shortage& shortage, const LimitShortfall& shortfall) override;
  Outcome Request(const Shortage& shortage, const LimitShortfall& shortfall,
                  LaterAvailable later_available) override;
  // The queue goes by each waiter's own SpillProspect instead, which has no time limit.
  bool Pending(DeviceIndex /*device*/, const Account& /*limit*/,
               bool /*driver_refused*/) const override {
    return false;
  }

 private:
  struct Victim {
    ClientDeviceState* client_device = nullptr;
    bool waits = false;
    bool ready = false;  // If not, it is a deadlocked process whose work has yet to end.
    Bytes spare;         // Beyond what it has been asked for.
  };

  // Those that may be spilled for `demand`, in the order in which they are asked.
  std::vector<Victim> FindVictims(const Shortage& shortage, const Demand& demand);
  bool IsIdle(const ClientDeviceState& client_device);
  // Gives each victim its `spare`, so that together they take no domain below its min.
  void Apportion(const Demand& demand, std::vector<Victim>& victims) const;
  void AskFor(const Demand& demand, const std::vector<Victim>& victims, Bytes lack);

  const CoreState& state_;
  SpillTracker& spills_;
  const PressureTracker& pressure_;
};

}  // namespace mb::core
