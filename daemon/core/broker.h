#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "daemon/core/effects.h"
#include "daemon/core/messages.h"
#include "daemon/core/reports.h"
#include "daemon/core/settings.h"
#include "daemon/core/shared_messages.h"

namespace mb::core {

struct Parts;
struct Plan;
struct Saved;

// The daemon's state machine: events come in as calls, and leave as return values and effects.
// It validates all input, and a call that fails changes nothing.
// Ownership: borrows the clock and the effects, which must outlive it.
// Threads: one. After every call, ask NextTick() when to call OnTick().
class Broker {
 public:
  Broker(Settings settings, const Clock& clock, Effects& effects);
  ~Broker();

  // Takes over what an earlier daemon saved, and begins the journal. Call it once, when domains are
  // all that there is, and then OnDeath for the processes that have died. `at_hand` are the shared
  // buffers whose descriptors the server has. It fails only as Saved::Check does.
  absl::Status Restore(Saved saved, const std::set<ChargeId>& at_hand = {});
  // An id that differs for each Restore.
  uint64_t run_id() const;
  const Timing& timing() const;

  // A UUID in any letter case, an index as text, or empty for device 0.
  absl::StatusOr<DeviceIndex> FindDevice(const std::string& name) const;

  // Clients.
  absl::StatusOr<Attachment> Attach(const Peer& peer, const AttachRequest& request);
  absl::Status Detach(Caller caller);
  absl::Status CheckCaller(Caller caller) const;
  // Answers with a Grant or a Refusal.
  void Charge(CallId call, Caller caller, const ChargeRequest& request);
  // Answers with a Grant.
  void Reissue(CallId call, Caller caller, const std::vector<ChargeId>& segments);
  // The caller of Charge or OpenShared gave up. If the call has had no answer yet, it gets
  // Cancelled.
  void Cancel(CallId call);
  // These two answer with Released.
  void Free(CallId call, Caller caller, const FreeRequest& request);
  void TrimPool(CallId call, Caller caller, DeviceIndex device);
  absl::Status Shrink(Caller caller, RequestId id, ChargeId reservation, Bytes by,
                      std::optional<Bytes> slack = std::nullopt);
  absl::StatusOr<HoldId> BeginHold(Caller caller, RequestId id, DeviceIndex device);
  absl::Status EndHold(Caller caller, RequestId id, HoldId hold);
  absl::Status ReportFailure(Caller caller, const FailureReport& report);
  absl::StatusOr<Usage> GetUsage(Caller caller, DeviceIndex device) const;
  absl::StatusOr<std::string> DescribeWait(Caller caller) const;
  // The server clears a client's offer while it does not listen.
  absl::Status SetOffer(Caller caller, Offer offer);
  absl::Status AnswerPressure(Caller caller, AskId ask);
  // The key of the memory behind a segment, if `process` holds that segment or has it open.
  std::optional<ChargeId> MemoryOf(ProcessId process, ChargeId segment) const;

  // Shared buffers. OpenShared answers with Opened, and SealShared returns the buffer's id.
  void OpenShared(CallId call, Caller caller, const OpenRequest& request);
  absl::StatusOr<ChargeId> SealShared(Caller caller, SealRequest request);
  absl::Status CloseShared(Caller caller, const CloseRequest& request);
  absl::Status RemoveShared(const Peer& actor, const RemoveRequest& request);
  std::vector<SharedStatus> ListShared(const Peer& reader) const;
  // Whether any shared buffer is open, or is kept and cannot be made again.
  bool NeedsSharedBuffers() const;
  // The buffers whose descriptors the caller should hand back.
  std::vector<ChargeId> WantedFrom(Caller caller) const;
  // Runs `take` if the buffer lacks a descriptor and `process` may give it. Unless that fails, the
  // buffer can then be opened again.
  absl::Status HandBack(ProcessId process, ChargeId buffer,
                        absl::FunctionRef<absl::Status(const Sealed&)> take);

  // Processes. Both ignore one that has no client.
  void OnConnection(ProcessId process, bool connected);
  void OnDeath(ProcessId process);
  bool HasClients() const;

  // Devices. A result of ResourceExhausted means that the driver was out of memory.
  void OnCreated(OrderId order, const absl::Status& result);
  void OnReleased(ChargeId key, const absl::Status& result);
  // The driver failed to take back memory of an order that failed.
  void OnStranded(DeviceIndex device, const NewSegment& segment);
  // Says why the device cannot be used, or with an empty text that it can again. Meanwhile no
  // answer waits for its driver. Requests for its memory are refused, unless the driver only
  // `hangs`: that is likely to end, so they wait until their deadlines.
  void OnTrouble(DeviceIndex device, const std::string& trouble, bool hangs = false);
  // A reading that failed is passed as nothing.
  void OnSample(DeviceIndex device, const std::optional<DeviceSample>& sample, bool asked);

  Instant NextTick() const;
  void OnTick();

  // Operators. The server checks their rights.
  absl::StatusOr<DomainInfo> SetDomain(const std::string& name, const DomainChange& change);
  absl::Status RemoveDomain(const std::string& name);
  absl::Status FreezeDomain(const std::string& name, bool frozen);
  // Puts all of `plan` in force at once. Clients, charges and generations stay.
  absl::Status Reconfigure(const Plan& plan);
  // Whether `plan` would hold on these devices if there were no clients. It changes nothing.
  absl::Status CheckPlan(const Plan& plan) const;
  // The jobs that SetDomain and Reconfigure have taken a guarantee from since the last call.
  std::vector<std::string> TakeOutrankedJobs();
  // Gives the clients that have attached the rights of who they are today.
  void SetOperators(absl::FunctionRef<bool(const Peer&)> is_operator);
  absl::StatusOr<DomainInfo> FindDomain(const std::string& name) const;
  std::vector<DomainInfo> ListDomains() const;
  std::vector<DeviceStatus> Status() const;
  // Only considers the requests of `uid`, if that is given.
  absl::StatusOr<Explanation> Explain(const Subject& subject, std::optional<uint32_t> uid) const;
  // Records who evicts `subject`, and returns the processes that the server must end.
  absl::StatusOr<std::vector<ProcessId>> Evict(const Subject& subject, const Peer& actor);

  // Answers every open call with Unavailable, and records the failures that await a callback.
  // Later calls of Charge and OpenShared are answered the same way.
  void Shutdown();

  // Recounts everything from the charges, and returns the first mismatch.
  absl::Status CheckInvariants() const;
  // For checks that run after every event, and cannot afford Status().
  const Parts& parts() const { return *parts_; }

 private:
  std::unique_ptr<Parts> parts_;
};

}  // namespace mb::core
