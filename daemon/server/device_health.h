#pragma once

#include <array>
#include <string>

#include "absl/status/status.h"
#include "common/base/clock.h"
#include "daemon/device/call_watch.h"

namespace mb::server {

// Judges one device from looks at its calls into the driver, and from the outcome of probes.
// A hang is measured in looks rather than by the clock, so the time for which the daemon itself was
// stopped counts for nothing.
// Threads: one.
class DeviceHealth {
 public:
  using Calls = std::array<device::CallWatch::Call, 2>;

  // A call that has taken `timeout` hangs.
  explicit DeviceHealth(Duration timeout) : timeout_(timeout) {}

  static Duration LookInterval(Duration timeout);
  void Look(const Calls& calls);

  // The outcome of the latest attempt to start the device, or to use it on trial.
  void OnStart(const absl::Status& result);
  void OnProbe(const absl::Status& result);

  bool started() const { return started_; }
  bool hung() const { return !hang_.empty(); }
  bool failed() const { return !failure_.empty(); }
  // Why the device cannot be used; empty if it can.
  const std::string& trouble() const { return hung() ? hang_ : failure_; }

 private:
  struct Seen {
    uint64_t number = 0;
    Duration taken{};
  };

  const Duration timeout_;
  std::array<Seen, std::tuple_size_v<Calls>> seen_;
  bool started_ = false;
  std::string hang_;
  std::string failure_ = "it has not started yet";
};

}  // namespace mb::server
