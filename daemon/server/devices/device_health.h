#pragma once

#include <array>
#include <string>

#include "absl/status/status.h"
#include "common/base/clock.h"
#include "daemon/device/driver_call_tracker.h"

namespace mb::server {

// Decides whether one device is usable, from regular observations of its driver calls and from the
// outcome of probes. A hang is measured by counting observations rather than by the clock, so time
// during which the daemon itself was stopped does not count.
// Threads: one.
class DeviceHealth {
 public:
  using Calls = std::array<device::DriverCallTracker::CurrentCall, 2>;

  // A driver call that has taken `timeout` counts as hung.
  explicit DeviceHealth(Duration timeout) : timeout_(timeout) {}

  // How often Observe() must be called.
  static Duration ObserveInterval(Duration timeout);
  void Observe(const Calls& calls);

  // The outcome of the latest attempt to start the device, or to probe it. `remedy` is what to
  // do about a device that stays lost.
  void OnStart(const absl::Status& result);
  void OnProbe(const absl::Status& result, const std::string& remedy);

  bool started() const { return started_; }
  bool hung() const { return !hang_.empty(); }
  bool failed() const { return !failure_.empty(); }
  // Why the device cannot be used; empty if it can.
  const std::string& trouble() const { return hung() ? hang_ : failure_; }

 private:
  struct ObservedCall {
    uint64_t number = 0;
    Duration taken{};
  };

  const Duration timeout_;
  std::array<ObservedCall, std::tuple_size_v<Calls>> observed_;
  bool started_ = false;
  std::string hang_;
  std::string failure_ = "it has not started yet";
};

}  // namespace mb::server
