#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/model/core_state.h"

namespace mb::core {

// Builds the events that operators and tools can follow, and writes them to a device's two rings:
// the activity ring (grants, frees, waits and so on) and the failure ring (refusals).
class EventRecorder {
 public:
  explicit EventRecorder(CoreState& state) : state_(state) {}

  // An event with its times and whom it is about, for the caller to complete.
  Event MakeEvent(EventKind kind, DeviceIndex device) const;
  Event MakeEvent(EventKind kind, DeviceIndex device, const Domain& domain) const;
  Event MakeEvent(EventKind kind, const ClientDeviceState& client_device) const;

  void Activity(const Event& event);
  void Activity(EventKind kind, const ClientDeviceState& client_device, std::optional<Bytes> bytes,
                std::optional<ChargeId> charge = std::nullopt);

  void Granted(const ClientDeviceState& client_device, Bytes bytes, ChargeId charge, Instant asked,
               Instant admitted, const std::string& wait_cause);
  // The end of a wait that led to neither a grant nor a refusal.
  void WaitEnded(EventKind kind, const ClientDeviceState& client_device, Bytes bytes, Instant asked,
                 const std::string& wait_cause);
  // Records a free, but holds the record back for a moment, or until the next record of another
  // kind. Further shrinks of the reservation are added to it, and a larger grant that follows at
  // once takes its place and records the net growth. Otherwise a program under `run` would fill the
  // ring: it shrinks once for each piece that it spills, and before most grants.
  void Shrunk(const ClientDeviceState& client_device, Bytes by, ChargeId reservation);
  // Records that the client's held bytes fell although no charge ended just now, as after a
  // rollback. Without this record, a reader of the ring would keep the old figure.
  void HeldBytesFell(const ClientDeviceState& client_device) {
    Activity(EventKind::kFree, client_device, Bytes());
  }

  // One record on each device where the client has asked for memory, else one on the first.
  void Eviction(const Client& client, const Peer& actor);

  // Records one refused attempt. If the client has a failure callback, the record is held back
  // until Resolve() says what the callback did, or Timing::failure_report has passed.
  FailureId Failure(const ClientDeviceState& client_device, const FailureInfo& failure,
                    bool has_callback, Duration waited = {});

  // Writes the failure record that was held back for this report. It does nothing if that was
  // written already.
  void Resolve(const Client& client, FailureId id, std::optional<FailureAction> action,
               std::optional<uint64_t> callback_generation);

  // Writes the client's failure records that were held back, without an action.
  void Flush(const Client& client);
  // Writes all records that were held back and are due by `time`.
  void FlushUntil(Instant time);

  Instant NextTick() const {
    return std::min(frees_due_, pending_.empty() ? kNever : pending_.begin()->second.due);
  }

 private:
  struct Pending {
    Event event;
    Instant due;
  };

  void WriteFrees();
  std::vector<Event>::iterator FindFree(ChargeId reservation);

  CoreState& state_;
  std::vector<Event> frees_;  // Those that Shrunk() has held back, oldest first.
  Instant frees_due_ = kNever;
  std::map<FailureId, Pending> pending_;  // Ids rise with time, so the first is due first.
};

}  // namespace mb::core
