#pragma once

#include <map>
#include <optional>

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

  void Activity(const Event& event) { state_.effects.Record(RingKind::kActivity, event); }
  void Activity(EventKind kind, const ClientDeviceState& client_device, std::optional<Bytes> bytes,
                std::optional<ChargeId> charge = std::nullopt);

  void Granted(const ClientDeviceState& client_device, Bytes bytes, ChargeId charge, Instant asked,
               Instant admitted);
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

  // These write failure records that were held back, without an action.
  void Flush(const Client& client);
  void FlushUntil(Instant time);

  Instant NextTick() const { return pending_.empty() ? kNever : pending_.begin()->second.due; }

 private:
  struct Pending {
    Event event;
    Instant due;
  };

  CoreState& state_;
  std::map<FailureId, Pending> pending_;  // Ids rise with time, so the first is due first.
};

}  // namespace mb::core
