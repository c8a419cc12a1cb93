#pragma once

#include <vector>

#include "daemon/core/reclaim/pressure_tracker.h"
#include "daemon/core/reclaim/reclaim_source.h"

namespace mb::core {

// Reclaims memory that applications are using, by sending Pressure notices of the kind kCallback,
// which run their pressure callbacks. That costs the application work, so this source asks only for
// the urgent part of a shortfall. A callback that gave too little is left alone until its client
// has been granted more, or until Timing::callback_repeat has passed and a new request waits.
class CallbackSource final : public ReclaimSource {
 public:
  CallbackSource(const CoreState& state, PressureTracker& pressure)
      : state_(state), pressure_(pressure), next_repeat_(state.devices.size()) {}

  bool MayGive(const Shortage& /*shortage*/, const LimitShortfall& shortfall) const override {
    return pressure_.MayAskBelow(*shortfall.limit, kKind);
  }

  Bytes Available(const Shortage& shortage, const LimitShortfall& shortfall) override {
    if (shortfall.urgent.zero()) return {};
    return pressure_.AskableBytes(shortage, *shortfall.limit, kKind);
  }

  Outcome Request(const Shortage& shortage, const LimitShortfall& shortfall,
                  LaterAvailable /*later_available*/) override {
    pressure_.AskUntilCovered(shortage, *shortfall.limit, shortfall.urgent, kKind);
    return Outcome::kTryNext;
  }

  bool Pending(DeviceIndex device, const Account& limit, bool /*driver_refused*/) const override {
    return pressure_.AwaitsAnswer(device, limit, kKind);
  }

  void OnWaiter(ClientDeviceState& client_device) override {
    Instant& next = next_repeat_[client_device.device];
    if (state_.now < next) return;
    const Duration interval = state_.settings.timing.callback_repeat;
    next = state_.now + interval;
    pressure_.AllowAskingAllAgain(client_device.device, kKind, state_.now - interval);
  }

  void OnCharged(ClientDeviceState& client_device) override {
    pressure_.AllowAskingAgain(client_device, kKind);
  }

 private:
  static constexpr PressureKind kKind = PressureKind::kCallback;

  const CoreState& state_;
  PressureTracker& pressure_;
  std::vector<Instant> next_repeat_;  // By device.
};

}  // namespace mb::core
