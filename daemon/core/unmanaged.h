#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "daemon/core/state.h"

namespace mb::core {

// Keeps each device's unmanaged memory, and with it its capacity, up to date from samples.
class Unmanaged {
 public:
  explicit Unmanaged(World& world) : world_(world), devices_(world.devices.size()) {}

  // Asks for a sample that starts after this call, and returns a number for Arrived().
  uint64_t Refresh(DeviceIndex device);
  // The same for a waiter. Sampling holds up the driver's calls in every process, so one that has
  // time gets no sample of its own if one was asked for lately.
  uint64_t RefreshBy(DeviceIndex device, Instant deadline);
  bool Arrived(DeviceIndex device, uint64_t sample) const {
    return devices_[device].done >= sample;
  }

  // A process's context is in use outside the broker. Until a sample shows it, it counts at its
  // usual size; otherwise a grant could take the room of a guarantee.
  void OnNewProcess(DeviceIndex device, uint32_t pid);

  void OnSample(DeviceIndex device, const std::optional<DeviceSample>& sample, bool asked);
  // Charges were restored, which may explain what the latest samples found.
  void Reconsider();

 private:
  // At most one asked sample is under way on a device.
  struct Progress {
    uint64_t done = 0;
    uint64_t wanted = 0;
    Instant asked{};
    DeviceSample latest;
    Bytes unlisted;  // What the last sample found in use beyond its list of processes.
    std::vector<std::pair<uint64_t, uint32_t>>
        unseen;  // New pids, by the sample that will have each.
  };

  void UpdateUsable(DeviceIndex device);
  void Apply(DeviceIndex index, const DeviceSample& sample);

  World& world_;
  std::vector<Progress> devices_;
};

}  // namespace mb::core
