#pragma once

#include "daemon/core/reclaim/callback_source.h"
#include "daemon/core/reclaim/evictable_buffer_source.h"
#include "daemon/core/reclaim/idle_cache_source.h"
#include "daemon/core/reclaim/pool_source.h"
#include "daemon/core/reclaim/pressure_tracker.h"
#include "daemon/core/reclaim/spill_source.h"

namespace mb::core {

// Takes memory back for the requests that wait for it. For each limit that is short, it goes down a
// list of ReclaimSource objects, cheapest first. It owns the sources, and the trackers
// through which they ask clients.
class Reclaimer {
 public:
  Reclaimer(CoreState& state, EventRecorder& recorder, SegmentCache& segment_cache,
            SharedBufferTable& buffer_table);

  // The wait queue calls this after each pass. A shortage without shortfalls ends the pressure on
  // the device. Returns whether it made room at once, so that the queue must pass again.
  bool Reclaim(const Shortage& shortage);
  // Whether ReclaimSource::Pending holds for any source.
  bool Pending(DeviceIndex device, const Account& limit, bool driver_refused) const;

  // A request of this client has begun to wait.
  void OnWaiter(ClientDeviceState& client_device);
  // This client was granted memory.
  void OnCharged(ClientDeviceState& client_device);

  // Clients' offers, answers and frees go straight to the tracker, and so does the timer.
  PressureTracker& pressure() { return pressure_; }
  const PressureTracker& pressure() const { return pressure_; }
  SpillTracker& spills() { return spills_; }
  const SpillTracker& spills() const { return spills_; }

 private:
  // The list of sources. Calls `visit` with each, cheapest first, until a call returns true. Each
  // source keeps its own type, so that the calls are inlined: they run at every event.
  template <typename Self, typename Visit>
  static bool AnySource(Self& self, Visit visit) {
    return visit(self.pools_) || visit(self.idle_caches_) || visit(self.evictable_buffers_) ||
           visit(self.callbacks_) || visit(self.idle_processes_);
  }

  // What is left of `shortfall` once the spills that are under way have ended.
  LimitShortfall AfterSpills(const Shortage& shortage, LimitShortfall shortfall) const;
  ReclaimSource::Outcome Request(ReclaimSource& source, const Shortage& shortage,
                                 const LimitShortfall& shortfall);

  const CoreState& state_;
  PressureTracker pressure_;
  SpillTracker spills_;
  PoolSource pools_;
  IdleCacheSource idle_caches_;
  EvictableBufferSource evictable_buffers_;
  CallbackSource callbacks_;
  SpillSource idle_processes_;
};

}  // namespace mb::core
