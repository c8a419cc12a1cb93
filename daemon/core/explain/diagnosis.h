#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/admission/waiter.h"
#include "daemon/core/explain/obstruction.h"
#include "daemon/core/reclaim/reclaimer.h"

// Collects the facts that explain why a request waits or was refused: the limit in its way, who
// holds the memory, and who was asked to give some back. diagnosis_format.h puts them into words.
namespace mb::core {

// A shared buffer that takes up room under the limit.
struct HeldBuffer {
  std::string name;  // Empty if the requester may not open it.
  std::string domain;
  Bytes bytes;
  size_t uses = 0;
};

// Some of a device's unmanaged memory, with the processes that use the most of it.
struct UnmanagedPart {
  Bytes bytes;
  std::vector<Holder> largest;
};

// A snapshot of one refusal or wait. It refers to no live object, so it outlasts the processes
// involved. Many are kept, so it holds only what an explanation shows.
struct Diagnosis {
  ClientId client{};
  Holder requester;  // `bytes` is the request, rounded as it is charged.
  FailureInfo failure;
  Instant at{};
  Duration waited{};
  bool waiting = false;
  bool held_for_peaks = false;
  bool at_max = false;  // See DomainAtMax().
  bool binds = false;   // The request is for a job's min.
  bool for_context = false;
  bool restores = false;
  bool spilling = false;  // The requester itself is being spilled.
  SpillProspect prospect = SpillProspect::kNone;
  Bytes host_used;  // These two are for SpillProspect::kHostFull.
  Bytes host_budget;
  Bytes job_spilled;      // If the limit is a job's max, what counts against it from the host.
  std::string suspended;  // With that reason: what `membroker resume` takes.

  bool barred = false;         // The limit is a domain that may not use the device.
  std::string absent_devices;  // With `barred`: those that the domain is pinned to, as a list.
  Bytes budget;
  Bytes outer_cap;  // The tightest limit over a domain's max.
  // Guaranteed to others under the limit: all of that if the request never fits, else the unused
  // part.
  Bytes guaranteed;
  UnmanagedPart uncharged;  // Of processes in domains.
  UnmanagedPart outside;    // Of all others.
  Bytes contexts;           // Kept for guaranteed domains; if it never fits, for the requester.
  std::string detail;       // The driver's own words.

  std::vector<Holder> holders;  // The largest under the limit.
  size_t other_holders = 0;
  std::vector<HeldBuffer> buffers;  // The largest shared ones under the limit.
  Bytes other_buffers;
  std::optional<Holder> blocker;  // See FindAhead().
  std::vector<AskRecord> asks;    // The latest asks to give memory back.
  size_t earlier_asks = 0;
  Bytes given_back;  // What all asks brought, the earlier ones included.

  bool limit_is_job = false;
  bool limit_made_by_run = false;  // That job was made by `membroker run`.
  bool in_library_job = false;     // The requester's job was not, so it has no flags to change.
  bool may_outrank = false;  // With `binds`: its user may give it a priority above `obstruction`'s.
  bool limit_is_allotment = false;
  bool for_requester = false;  // The requester reads it, whose own jobs are then "your".
  bool by_operator = false;
  bool movable = false;
  bool no_spill = false;   // The requester's job has --no-spill.
  bool has_peak = false;   // The requester, or a job over it, has declared a peak.
  bool outranked = false;  // See IsOutranked.
  std::optional<Obstruction> obstruction;
};

// Takes a snapshot of the state behind `waiter.obstacle`.
Diagnosis Diagnose(const CoreState& state, const Reclaimer& reclaimer, const Waiter& waiter);

// What a one-line explanation blames for a lack of room.
enum class Culprit {
  kNone,        // The requester's own job has what there is.
  kWorkingSet,  // These two are Diagnosis::obstruction.
  kHolder,
  kSharedBuffer,  // The first of Diagnosis::buffers.
  kOutside,       // Programs outside the broker.
};
Culprit CulpritOf(const Diagnosis& diagnosis);

// The diagnosis as `requester` may see it; see HideFrom().
Diagnosis AsSeenBy(const Peer& requester, Diagnosis diagnosis);

// The diagnosis of a refusal that the client reported: by a member or scope, which are limits
// inside its own heap.
Diagnosis DiagnoseReportedFailure(const CoreState& state, const Client& client,
                                  FailureInfo failure);

// Keeps the latest refusal of each of the kKept clients that were refused most recently, so that
// `membroker why` can explain it afterwards.
class RefusalHistory {
 public:
  static constexpr size_t kKept = 1024;

  void Add(Diagnosis refusal);
  const std::map<uint64_t, Diagnosis>& refusals() const { return refusals_; }  // Oldest first.

 private:
  std::map<uint64_t, Diagnosis> refusals_;
  std::map<ClientId, uint64_t> latest_;
  uint64_t added_ = 0;
};

}  // namespace mb::core
