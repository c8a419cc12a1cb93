#pragma once

#include "daemon/core/reclaim/pressure_tracker.h"
#include "daemon/core/reclaim/reclaim_source.h"

namespace mb::core {

// Reclaims memory that clients hold but do not use, such as a heap's free segments or a framework's
// cache, by sending them Pressure notices of the kind kIdle. A client that had too little idle
// memory goes on owing the rest and frees it when it can, so nothing has to poll that client.
class IdleCacheSource final : public ReclaimSource {
 public:
  explicit IdleCacheSource(PressureTracker& pressure) : pressure_(pressure) {}

  bool MayGive(const Shortage& /*shortage*/, const LimitShortfall& shortfall) const override {
    return pressure_.MayAskBelow(*shortfall.limit, kKind);
  }

  Bytes Available(const Shortage& shortage, const LimitShortfall& shortfall) override {
    return pressure_.AskableBytes(shortage, *shortfall.limit, kKind);
  }

  Outcome Request(const Shortage& shortage, const LimitShortfall& shortfall,
                  LaterAvailable /*later_available*/) override {
    pressure_.AskUntilCovered(shortage, *shortfall.limit, shortfall.total, kKind);
    return Outcome::kTryNext;
  }

  bool Pending(DeviceIndex device, const Account& limit, bool /*driver_refused*/) const override {
    return pressure_.AwaitsAnswer(device, limit, kKind);
  }

  // A new waiter's own idle memory is always worth asking for again.
  void OnWaiter(ClientDeviceState& client_device) override {
    pressure_.AllowAskingAgain(client_device, kKind);
  }

 private:
  static constexpr PressureKind kKind = PressureKind::kIdle;

  PressureTracker& pressure_;
};

}  // namespace mb::core
