#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "daemon/core/model/core_state.h"
#include "daemon/core/model/event_recorder.h"

namespace mb::core {

// Manages the segments that no client has: those that are idle in the domains' pools, and those on
// their way back to the driver. It keeps the ledger's cached bytes in step with the pools, and
// answers a Free call once the driver has taken back what the call released.
// Invariant: idle segments never take an account past its limit. Held and cached bytes together
// pass a limit only if the held bytes alone do.
class SegmentCache {
 public:
  SegmentCache(CoreState& state, EventRecorder& recorder);

  // Each does as the Pool method of that name, and keeps the ledger's cached bytes in step.
  void SetLimits(Domain& domain, DeviceIndex device, const PoolLimits& limits);
  std::optional<IdleSegment> Take(const ClientDeviceState& client_device, Backing backing,
                                  Bytes size, Bytes most);
  void Miss(const ClientDeviceState& client_device, uint64_t count, Bytes size);
  void Put(Domain& domain, DeviceIndex device, const IdleSegment& segment);

  // Gives memory straight back to the driver, which zeroes it.
  void Release(DeviceIndex device, ChargeId memory, Bytes size);

  // Releases as few idle segments as restores the invariant on the path from `account`.
  void MakeRoom(DeviceIndex device, Account& account);
  // Release every idle segment of one pool, or of the device.
  void Empty(Domain& domain, DeviceIndex device);
  void Empty(DeviceIndex device);

  // `call` is answered with `status` once the releases that start between these two calls are done.
  // A release that fails is no error for the caller, whose charge has ended anyway.
  void BeginReply(CallId call);
  void EndReply(const absl::Status& status);

  void OnReleased(ChargeId memory, const absl::Status& result);
  bool Releasing(DeviceIndex device) const { return releasing_count_[device] > 0; }
  void AbortReplies(const absl::Status& status);

  // Charges the device for memory that the driver failed to free, so that it is never granted
  // again. The rest of the device is still served.
  void Quarantine(DeviceIndex index, ChargeId memory, Bytes size);
  // See Broker::OnDeviceHealth. Free calls that wait for an unhealthy device are answered as done,
  // since their charges have ended already.
  void SetHealth(DeviceIndex device, const std::string& problem);

 private:
  struct InFlight {
    DeviceIndex device = 0;
    Bytes size;
    CallId call{};
  };
  struct Reply {
    size_t outstanding = 1;  // One more than its releases, until EndReply.
    Bytes bytes;
    absl::Status status;
  };

  // Runs `change(pool, release)`, and then updates the ledger's cached bytes.
  template <typename Change>
  void WithPool(Domain& domain, DeviceIndex device, Change change);
  void ReleaseIdle(Domain& domain, DeviceIndex device, Bytes wanted);
  void AdvanceReply(CallId call, const absl::Status& result);

  CoreState& state_;
  EventRecorder& recorder_;
  std::vector<std::map<DomainId, Domain*>>
      domains_with_idle_;  // By device: those with idle segments.
  std::unordered_map<ChargeId, InFlight> releasing_;
  std::vector<size_t> releasing_count_;
  std::map<CallId, Reply> replies_;
  CallId current_{};
};

// The error for a request to an unhealthy device. While the driver only hangs it is Unavailable, so
// that the client repeats its call until its deadline.
absl::Status UnhealthyError(const CoreState& state, DeviceIndex device);

}  // namespace mb::core
