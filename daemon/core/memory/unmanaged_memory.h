#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "daemon/core/ledger/account_table.h"
#include "daemon/core/model/core_state.h"

namespace mb::core {

// The device's unmanaged memory by process, largest first. Where the driver lists no processes, it
// is a context of the usual size for each client's, for as far as the unmanaged memory goes.
std::vector<ProcessUse> EstimateUnmanagedByProcess(const Device& device);

// Tracks unmanaged memory: what is in use on a device without a charge, such as driver contexts
// and other programs. It works that out from samples of the driver's figures, and lowers the
// device's capacity in the ledger to match.
class UnmanagedMemory {
 public:
  explicit UnmanagedMemory(CoreState& state)
      : state_(state), devices_(state.devices.size()), reserved_high_(state.ledger.indexer()) {}

  // Asks for a sample that starts after this call, and returns a number for SampleArrived().
  uint64_t Refresh(DeviceIndex device);
  // Like Refresh(), for a request that waits for memory until `deadline`. Sampling holds up the
  // driver's calls in every process, so if a sample was asked for lately, a request whose deadline
  // is far enough away uses the next periodic one.
  uint64_t RefreshBy(DeviceIndex device, Instant deadline);
  // Starts a sample if the client has had no memory yet. The agent asks just before it makes a
  // context, so the program sees the room of an outside program that has just ended.
  void OnUsageQuery(const ClientDeviceState& client_device);
  bool SampleArrived(DeviceIndex device, uint64_t sample) const {
    return devices_[device].done >= sample;
  }

  // A process is about to use the device. Its driver context is unmanaged memory, which counts at
  // its usual size until a sample shows it. Otherwise a grant could take the room of a guarantee.
  void OnNewProcess(DeviceIndex device, uint32_t pid);

  // A process has waited for room for its context, and will now try the driver again. The room is
  // kept until a sample shows the context, or for one interval between samples.
  void KeepRoomForContext(DeviceIndex device, uint32_t pid);
  // The driver has refused memory that the ledger had room for. The samples may never show why:
  // it may need more than DeviceSpec::driver_margin, or a context for the daemon first. So the
  // capacity is lower by a context's size for one interval between samples, and reclaim frees more.
  void LowerCapacityBriefly(DeviceIndex device) { KeepRoomForContext(device, kNoProcess); }
  // The process has found no room for its context after all.
  void ForgetExpectedContext(DeviceIndex device, uint32_t pid);
  // Call this after a client's reservations may have grown.
  void OnReserved(const ClientDeviceState& client_device) {
    Bytes& high = reserved_high_[client_device.account];
    high = std::max(high, client_device.reserved);
  }

  void OnSample(DeviceIndex device, const std::optional<DeviceSample>& sample, bool asked);
  // Call this after restoring charges, which may explain memory that the latest samples found.
  void ReapplyLatestSamples();
  const DeviceSample& latest(DeviceIndex device) const { return devices_[device].latest; }

 private:
  static constexpr uint32_t kNoProcess = 0;  // The key in `unseen` for LowerCapacityBriefly().

  // A context that counts until a sample lists it, or until one that must have found it.
  struct ExpectedContext {
    uint64_t sample = 0;
    Instant not_before{};
  };

  // The sampling of one device. Samples that were asked for are numbered, and at most one is under
  // way.
  struct Progress {
    uint64_t done = 0;
    uint64_t wanted = 0;
    Instant asked{};
    DeviceSample latest;
    Bytes inherited_high;      // Device::inherited when the last sample was applied.
    Bytes unlisted;            // What the last sample found in use beyond its list of processes.
    Bytes context_growth;      // From ContextGrowthUnderPeaks(), at the last sample.
    uint64_t spill_steps = 0;  // Device::spill_steps when the last sample was applied.
    std::map<uint32_t, ExpectedContext> unseen;  // By pid.
  };

  void UpdateUsable(DeviceIndex device);
  void Apply(DeviceIndex index, const DeviceSample& sample);

  CoreState& state_;
  std::vector<Progress> devices_;
  AccountTable<Bytes> reserved_high_;  // The most that a client has reserved since the last sample.
};

}  // namespace mb::core
