#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "daemon/core/memory/pending_opens.h"
#include "daemon/core/memory/shared_buffer_table.h"
#include "daemon/core/requests/charges.h"

namespace mb::core {

// Serves clients' requests about shared buffers: claiming a name, sealing, opening, closing and
// removing. An open of a buffer that is not sealed yet may wait, and is answered from here when the
// buffer is.
// Invariant: nobody waits for a buffer that can be opened, nor for a free name that it may claim.
class SharedBufferRequests {
 public:
  SharedBufferRequests(CoreState& state, EventRecorder& recorder, Charges& charges,
                       SharedBufferTable& buffer_table, PendingOpens& waits)
      : state_(state),
        recorder_(recorder),
        charges_(charges),
        buffer_table_(buffer_table),
        waits_(waits) {}

  // Answers `call`, now or later, unless it returns an error.
  absl::Status Open(CallId call, Client& client, const OpenRequest& request);
  // Returns the buffer's id.
  absl::StatusOr<ChargeId> Seal(Client& client, SealRequest request);
  absl::Status Close(Client& client, const CloseRequest& request);
  absl::Status Remove(const Peer& actor, const RemoveRequest& request);

  // These answer waiting calls with `why`.
  void Abandon(CallId call, const absl::Status& why);
  void AbandonWaits(Client& client, const absl::Status& why);
  void AbandonAll(const absl::Status& why);

  // Ends the client's claims on buffers that it has not sealed.
  void EndClaims(Client& client);
  // Ends all of the client's uses. It is only for a client that can no longer reach the memory.
  void EndUses(Client& client);

  // Adds a use, which the buffer has already, to the client.
  Opened RegisterUse(Client& client, RequestId id, SharedUseId use, SharedBuffer& buffer);

  // After a restart the daemon lacks the descriptors of shared buffers, until clients hand them
  // back. The next three methods, which hand_backs.cc implements, deal with that.
  //
  // Starts the time (Timing::hand_back) for which opens wait for a missing descriptor.
  void AwaitHandBacks();
  // The buffers whose descriptors the daemon lacks, and would take from this client. Sorted.
  static std::vector<ChargeId> DescriptorsWantedFrom(const Client& client);
  // See Broker::HandBack.
  absl::Status HandBack(const Process* process, ChargeId id,
                        absl::FunctionRef<absl::Status(const Sealed&)> take);

  Instant NextTick() const { return std::min(waits_.NextTick(), hand_backs_due_); }
  void OnTick();

  const PendingOpens& waits() const { return waits_; }

 private:
  absl::Status CheckRequest(const OpenRequest& request, const Peer& peer) const;
  // Returns whether the request is a retry, and so is now answered or will be.
  absl::StatusOr<bool> Repeat(CallId call, Client& client, const OpenRequest& request);
  absl::StatusOr<Opened> Claim(Client& client, const OpenRequest& request);
  absl::StatusOr<Opened> Hold(Client& client, RequestId id, SharedBuffer& buffer);
  void Reply(CallId call, absl::StatusOr<Opened> result);
  absl::Status CheckSeal(Client& client, const SealRequest& request) const;
  void End(Client& client, SharedUseId use);
  // Answers the calls that wait for `name` and can now go on. Each opens the buffer that it means,
  // or, if its name is free and it may create, claims it. The longest waiter goes first.
  void ServeWaiters(const std::string& name);
  // The same for both names by which a new buffer can be asked for.
  void ServeWaiters(const SharedBuffer& buffer);
  absl::Status NotSealedError(const OpenRequest& request, const Peer& peer, Duration waited) const;
  // For a buffer whose descriptor is missing: it may yet be handed back, or it will not be.
  bool IsAwaited(const SharedBuffer& buffer) const;
  bool IsLost(const SharedBuffer& buffer) const;
  absl::Status LostBufferError(const std::string& name, const SharedBuffer* buffer) const;
  void Record(EventKind kind, const SharedBuffer& buffer, const Client& client);

  CoreState& state_;
  EventRecorder& recorder_;
  Charges& charges_;
  SharedBufferTable& buffer_table_;
  PendingOpens& waits_;
  Instant hand_backs_due_ = kNever;  // kNever while none is awaited.
};

}  // namespace mb::core
