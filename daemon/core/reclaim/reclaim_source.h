#pragma once

#include "absl/functional/function_ref.h"
#include "daemon/core/model/core_state.h"
#include "daemon/core/reclaim/shortage.h"

namespace mb::core {

// One place that memory can be taken back from when requests are waiting for it. Reclaimer keeps
// the sources in a list, cheapest first, and goes down that list for each limit (a device's
// capacity or a cap) that has too little room for the waiting requests. To add a source, implement
// this interface and add it to Reclaimer::AnySource.
class ReclaimSource {
 public:
  enum class Outcome {
    kTryNext,   // Go on to the next source. It sees what clients were asked for, and asks for less.
    kWait,      // Leave the costlier sources alone for this limit, until answers have come.
    kMadeRoom,  // The ledger has changed, so the shortage must be worked out again.
  };
  // Computes the sum of Available() over the sources that come later in the list.
  using LaterAvailable = absl::FunctionRef<Bytes()>;

  virtual ~ReclaimSource() = default;

  // False if Request() would certainly do nothing. It runs for every limit that is short at every
  // event, so it must be inline and take constant time.
  virtual bool MayGive(const Shortage& shortage, const LimitShortfall& shortfall) const = 0;
  // The room that this source could make under the shortfall's limit, at best.
  virtual Bytes Available(const Shortage& shortage, const LimitShortfall& shortfall) = 0;
  // Takes memory back, or asks for it. It is called again at every event while the shortage lasts,
  // and must not ask twice for the same bytes.
  virtual Outcome Request(const Shortage& shortage, const LimitShortfall& shortfall,
                          LaterAvailable later_available) = 0;
  // Whether an earlier Request() may yet help a waiter that `limit` holds back, so that it is too
  // early to refuse it. `driver_refused` is set if only the driver has refused that waiter.
  virtual bool Pending(DeviceIndex device, const Account& limit, bool driver_refused) const = 0;

  // A request of this client has begun to wait.
  virtual void OnWaiter(ClientDeviceState& /*client_device*/) {}
  // This client was granted memory.
  virtual void OnCharged(ClientDeviceState& /*client_device*/) {}
};

}  // namespace mb::core
