#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "daemon/core/recorder.h"
#include "daemon/core/state.h"

namespace mb::core {

// The memory that no client has: idle in the domains' pools, or on its way back to the driver.
// Invariant: at every level, held and cached bytes together pass the limit only if held bytes do.
class Stock {
 public:
  Stock(World& world, Recorder& recorder);

  // Each does as the Pool method of that name, and keeps the ledger's cached bytes in step.
  void SetLimits(Domain& domain, DeviceIndex device, const PoolLimits& limits);
  std::optional<IdleSegment> Take(const Stake& stake, Backing backing, Bytes size, Bytes most);
  void Miss(const Stake& stake, uint64_t count, Bytes size);
  void Put(Domain& domain, DeviceIndex device, const IdleSegment& segment);

  // Gives memory straight back to the driver, which zeroes it.
  void Release(DeviceIndex device, ChargeId memory, Bytes size);

  // Releases as few idle segments as restores the invariant on the path from `account`.
  void MakeRoom(DeviceIndex device, Account& account);
  // Release every idle segment of one pool, or of the device.
  void Empty(Domain& domain, DeviceIndex device);
  void Empty(DeviceIndex device);

  // `call` is answered with `status` once the releases between these two are done. One that fails
  // is no error for the caller, whose charge has ended.
  void BeginReply(CallId call);
  void EndReply(const absl::Status& status);

  void OnReleased(ChargeId memory, const absl::Status& result);
  bool Releasing(DeviceIndex device) const { return releasing_count_[device] > 0; }
  void AbortReplies(const absl::Status& status);

  // Charges memory that the driver did not take back to the device. The rest is still served.
  void Quarantine(DeviceIndex index, ChargeId memory, Bytes size);
  // As Broker::OnTrouble. A free has ended its charge already, so it is answered as done.
  void SetTrouble(DeviceIndex device, const std::string& trouble);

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

  // Runs `change(pool, release)`.
  template <typename Change>
  void WithPool(Domain& domain, DeviceIndex device, Change change);
  void Reclaim(Domain& domain, DeviceIndex device, Bytes wanted);
  void Step(CallId call, const absl::Status& result);

  World& world_;
  Recorder& recorder_;
  std::vector<std::map<DomainId, Domain*>> stocked_;  // By device: those with idle segments.
  std::unordered_map<ChargeId, InFlight> releasing_;
  std::vector<size_t> releasing_count_;
  std::map<CallId, Reply> replies_;
  CallId current_{};
};

// Unavailable while the driver hangs, so that the client repeats its call until its deadline.
absl::Status UnhealthyError(const World& world, DeviceIndex device);

}  // namespace mb::core
