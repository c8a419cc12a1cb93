#pragma once

#include <map>
#include <optional>

#include "daemon/core/state.h"

namespace mb::core {

// Writes the records of both rings.
class Recorder {
 public:
  explicit Recorder(World& world) : world_(world) {}

  // A record with its times and whom it is about, for the caller to complete.
  Event About(EventKind kind, DeviceIndex device) const;
  Event About(EventKind kind, DeviceIndex device, const Domain& domain) const;
  Event About(EventKind kind, const Stake& stake) const;

  void Activity(const Event& event) { world_.effects.Record(RingKind::kActivity, event); }
  void Activity(EventKind kind, const Stake& stake, std::optional<Bytes> bytes,
                std::optional<ChargeId> charge = std::nullopt);

  void Granted(const Stake& stake, Bytes bytes, ChargeId charge, Instant asked, Instant admitted);
  // Memory that earlier records counted as held has left, with no charge ending now. Without this
  // record, a reader would keep the old figure.
  void Settled(const Stake& stake) { Activity(EventKind::kFree, stake, Bytes()); }

  // One record on each device where the client has asked for memory, else one on the first.
  void Eviction(const Client& client, const Peer& actor);

  // Records one attempt. If the client has a callback, the record waits for Resolve().
  FailureId Failure(const Stake& stake, const FailureInfo& failure, bool has_callback,
                    Duration waited = {});

  // Writes the record that waits for this answer. It does nothing if that was written already.
  void Resolve(const Client& client, FailureId id, std::optional<FailureAction> action,
               std::optional<uint64_t> callback_generation);

  // These write waiting records without an action.
  void Flush(const Client& client);
  void FlushUntil(Instant time);

  Instant NextTick() const { return pending_.empty() ? kNever : pending_.begin()->second.due; }

 private:
  struct Pending {
    Event event;
    Instant due;
  };

  World& world_;
  std::map<FailureId, Pending> pending_;  // Ids rise with time, so the first is due first.
};

}  // namespace mb::core
