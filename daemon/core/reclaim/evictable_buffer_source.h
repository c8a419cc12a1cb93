#pragma once

#include <vector>

#include "daemon/core/memory/shared_buffer_table.h"
#include "daemon/core/reclaim/pressure_tracker.h"
#include "daemon/core/reclaim/reclaim_source.h"

namespace mb::core {

// Reclaims shared buffers that nobody has open and that may be evicted (see IsReclaimable), least
// recently used first. An evicted buffer has to be filled again, so this source evicts only if that
// can end a wait, by itself or with the later sources, and only once clients have answered what
// they were asked for already.
class EvictableBufferSource final : public ReclaimSource {
 public:
  EvictableBufferSource(const CoreState& state, SharedBufferTable& buffer_table,
                        const PressureTracker& pressure)
      : state_(state), buffer_table_(buffer_table), pressure_(pressure) {}

  bool MayGive(const Shortage& /*shortage*/, const LimitShortfall& shortfall) const override {
    return !shortfall.limit->shared().zero() && !shortfall.least.unlimited();
  }
  Bytes Available(const Shortage& shortage, const LimitShortfall& shortfall) override;
  Outcome Request(const Shortage& shortage, const LimitShortfall& shortfall,
                  LaterAvailable later_available) override;
  // An eviction takes effect at once.
  bool Pending(DeviceIndex /*device*/, const Account& /*limit*/,
               bool /*driver_refused*/) const override {
    return false;
  }

 private:
  // Buffers to evict, and the room that evicting them would make under the limit.
  struct Victims {
    std::vector<SharedBuffer*> buffers;
    Bytes room;
  };

  // Chooses buffers until they make room for one waiter, or none is left.
  Victims ChooseVictims(const Shortage& shortage, const LimitShortfall& shortfall) const;

  const CoreState& state_;
  SharedBufferTable& buffer_table_;
  const PressureTracker& pressure_;
};

}  // namespace mb::core
