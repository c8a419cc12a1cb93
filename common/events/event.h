#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/bytes.h"
#include "common/base/ids.h"

// The records that the daemon keeps of what happened on a device. Each device has two rings of them
// (see event_ring.h): one for refused requests, and one for all other activity.
namespace mb {

// The numbers of these enums are stored in ring files and equal those of the wire API. A value
// from a newer peer is kept as it is and named "unknown(n)".

enum class RingKind : uint32_t { kFailures = 1, kActivity };

enum class EventKind : uint32_t {
  kFailure = 1,
  kGrant,
  kFree,
  kWait,
  kReclaim,  // Idle segments of the daemon's pool went back to the driver.
  kDeath,
  kAsk,     // A client was asked to give memory back.
  kAnswer,  // What that client gave back. `bytes` is absent if it did not answer.
  kEviction,
  kQuarantine,
  kBufferSeal,  // These are about the shared buffer whose id is `charge`.
  kBufferOpen,
  kBufferClose,
  kBufferRemoval,
  kBufferEviction,
  kSpill,  // A process has finished moving memory to the host, or back.
  kRestore,
  kAdmit,   // A wait for a min, or for room for a context, has ended well.
  kCancel,  // A wait has ended because the request was withdrawn.
};

enum class DomainKind : uint32_t { kQuery = 1, kCache };

enum class FailureSource : uint32_t { kPhysical = 1, kReservationLimit, kAllocationLimit };

enum class FailureReason : uint32_t {
  kNeverFits = 1,
  kNoRoom,
  kQueued,
  kDeadlock,
  kFrozen,
  kDriver,
  kUnhealthy,
  kMemberLimit,
  kSuspended,
};

enum class FailureAction : uint32_t { kDecline = 1, kRetry, kTrimAndRetry, kCallbackPanicked };

// The snake_case names that JSON, tables and logs use.
std::string Name(RingKind kind);
std::string Name(EventKind kind);
std::string Name(DomainKind kind);
std::string Name(FailureSource source);
std::string Name(FailureReason reason);
std::string Name(FailureAction action);

// A clause in the past tense, as in "its domain was frozen".
std::string Describe(FailureReason reason);

// The source of a refusal by a limit of a domain of this kind, or by one of its members or scopes.
constexpr FailureSource SourceOf(DomainKind kind) {
  return kind == DomainKind::kCache ? FailureSource::kAllocationLimit
                                    : FailureSource::kReservationLimit;
}

inline constexpr size_t kMaxDomainName = 128;
inline constexpr size_t kMaxWaitCause = 64;

// The domain whose limit refused a request.
struct AllocationDomain {
  DomainKind kind = DomainKind::kQuery;
  DomainId id{};
  uint64_t generation = 0;
  // The member of a query domain, or the scope of a cache domain, if the limit was its own.
  std::optional<uint64_t> member_id;
  // The requester's domain or one of its ancestors.
  std::string name;

  bool operator==(const AllocationDomain&) const = default;
};

struct PoolUsage {
  Bytes reserved_current;
  Bytes reserved_high;
  Bytes used_current;
  Bytes used_high;

  bool operator==(const PoolUsage&) const = default;
};

// Why a request was refused. proto/membroker/v1/events.proto documents the fields.
struct FailureInfo {
  DeviceIndex device = 0;
  FailureSource source = FailureSource::kPhysical;
  FailureReason reason = FailureReason::kNoRoom;
  Bytes requested;
  uint32_t callback_attempt = 1;
  uint32_t trim_retry_count = 0;
  std::optional<AllocationDomain> allocation_domain;
  std::optional<PoolUsage> pool_usage;
  std::optional<Bytes> limit;
  std::optional<Bytes> shortfall;

  bool operator==(const FailureInfo&) const = default;
};

// One record of either ring. A field that was not observed is absent, never zero.
struct Event {
  uint64_t sequence = 0;  // The ring assigns it.
  EventKind kind = EventKind::kFailure;
  DeviceIndex device = 0;
  std::optional<uint64_t> monotonic_ns;
  std::optional<uint64_t> wall_ns;

  // The process, client and domain that the record is about.
  std::optional<uint32_t> pid;
  std::optional<uint32_t> uid;
  std::optional<ClientId> client;
  std::string domain;  // Empty if absent.
  std::optional<uint64_t> generation;

  // Activity records.
  std::optional<Bytes> bytes;
  std::optional<Bytes> held;  // What the domain holds on this device after the event.
  std::optional<ChargeId> charge;
  std::optional<uint32_t> actor_pid;  // Who evicted the process, or removed the buffer.
  std::optional<uint32_t> actor_uid;

  // Failure records.
  std::optional<FailureInfo> failure;
  std::optional<FailureAction> action;
  std::optional<uint64_t> callback_generation;

  // In activity records with `held`: what the whole device holds, and then what each ancestor of
  // the domain holds, from the top.
  std::vector<Bytes> enclosing_held;
  std::optional<uint64_t> waited_ns;    // In the queue, before this outcome.
  std::optional<uint64_t> grant_ns;     // From its admission to this grant.
  std::optional<uint64_t> duration_ns;  // Of a spill or a restore.
  // What was in the way, in words: when a wait began or, in the record of its end, for the longest
  // time. A ring keeps its first kMaxWaitCause bytes. Empty if absent.
  std::string wait_cause;

  bool operator==(const Event&) const = default;
};

}  // namespace mb
