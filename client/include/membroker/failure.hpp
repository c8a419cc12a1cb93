// FailureInfo, which describes a refused request for memory, and its enums. OutOfMemory carries
// one, and a failure callback receives one. The enums keep values from a newer daemon, which Name
// gives as "unknown(n)".

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "membroker/events.h"
#include "membroker/failure.h"

namespace membroker {

enum class DomainKind : uint32_t { kQuery = MEMBROKER_DOMAIN_QUERY, kCache };

// Which kind of limit refused a request.
enum class Source : uint32_t {
  kPhysical = MEMBROKER_SOURCE_PHYSICAL,
  kReservationLimit,
  kAllocationLimit,
};

enum class Reason : uint32_t {
  kNeverFits = MEMBROKER_REASON_NEVER_FITS,
  kNoRoom,
  kQueued,
  kDeadlock,
  kFrozen,
  kDriver,
  kUnhealthy,
  kMemberLimit,
  kSuspended,
};

// What a failure callback answers.
enum class Action : uint32_t {
  kDecline = MEMBROKER_ACTION_DECLINE,
  kRetry,
  kTrimAndRetry,
  kCallbackPanicked,
};

inline constexpr Action kDecline = Action::kDecline;
inline constexpr Action kRetry = Action::kRetry;
inline constexpr Action kTrimAndRetry = Action::kTrimAndRetry;

inline std::string Name(DomainKind kind) {
  return membroker_enum_name(MEMBROKER_ENUM_DOMAIN_KIND, static_cast<uint32_t>(kind));
}
inline std::string Name(Source source) {
  return membroker_enum_name(MEMBROKER_ENUM_SOURCE, static_cast<uint32_t>(source));
}
inline std::string Name(Reason reason) {
  return membroker_enum_name(MEMBROKER_ENUM_REASON, static_cast<uint32_t>(reason));
}
inline std::string Name(Action action) {
  return membroker_enum_name(MEMBROKER_ENUM_ACTION, static_cast<uint32_t>(action));
}

// The domain whose limit refused a request: the requester's own, or an ancestor of it.
struct AllocationDomain {
  DomainKind kind{};
  uint64_t id = 0;
  uint64_t generation = 0;
  std::optional<uint64_t> member_id;  // The member or scope, if the limit was its own.
  std::string name;
};

struct PoolUsage {
  uint64_t reserved_current_bytes = 0;
  uint64_t reserved_high_bytes = 0;
  uint64_t used_current_bytes = 0;
  uint64_t used_high_bytes = 0;
};

// One refused attempt.
struct FailureInfo {
  uint32_t device_index = 0;  // In the daemon's list.
  Source source{};
  Reason reason{};
  uint64_t requested_bytes = 0;
  uint32_t callback_attempt = 0;
  uint32_t trim_retry_count = 0;
  std::optional<AllocationDomain> allocation_domain;
  std::optional<PoolUsage> pool_usage;
  std::optional<uint64_t> limit_bytes;
  std::optional<uint64_t> shortfall_bytes;
};

using Pressure = membroker_pressure;

namespace detail {

template <typename T>
std::optional<T> IfPresent(uint32_t present, uint32_t bit, const T& value) {
  return (present & bit) != 0 ? std::optional<T>(value) : std::nullopt;
}

inline FailureInfo FromC(const membroker_failure_info& c) {
  const AllocationDomain domain{DomainKind{c.domain_kind}, c.domain_id, c.domain_generation,
                                IfPresent(c.present, MEMBROKER_FAILURE_HAS_MEMBER, c.member_id),
                                c.domain};
  const PoolUsage usage{c.pool_reserved_current_bytes, c.pool_reserved_high_bytes,
                        c.pool_used_current_bytes, c.pool_used_high_bytes};
  return {c.device_index,
          Source{c.source},
          Reason{c.reason},
          c.requested_bytes,
          c.callback_attempt,
          c.trim_retry_count,
          IfPresent(c.present, MEMBROKER_FAILURE_HAS_DOMAIN, domain),
          IfPresent(c.present, MEMBROKER_FAILURE_HAS_POOL_USAGE, usage),
          IfPresent(c.present, MEMBROKER_FAILURE_HAS_LIMIT, c.limit_bytes),
          IfPresent(c.present, MEMBROKER_FAILURE_HAS_SHORTFALL, c.shortfall_bytes)};
}

}  // namespace detail
}  // namespace membroker
