#include "common/events/ring_format.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace mb::ring_format {
namespace {

// The word of each field. These numbers are part of the format.
enum Word : size_t {
  kPresent,
  kKind,
  kMonotonic,
  kWall,
  kPid,
  kUid,
  kClient,
  kGeneration,
  kAction,
  kCallbackGeneration,
  kSource,
  kReason,
  kRequested,
  kAttempts,  // The callback attempt in the low half, the trim-retry count in the high half.
  kLimit,
  kShortfall,
  kOwner,  // The allocation domain's kind in the low half, its name's length in the high half.
  kOwnerId,
  kOwnerGeneration,
  kOwnerMember,
  kReserved,
  kReservedHigh,
  kUsed,
  kUsedHigh,
  kBytes,
  kHeld,
  kCharge,
  kActor,  // The pid in the low half, the uid in the high half.
  kWaited,
  kGrantTime,
  kEnclosingCount,
  kDuration,
};

// A record without a failure keeps `enclosing_held` in these of a failure's words. Their bits stay
// clear, so a reader that knows them only as a failure's ignores them.
constexpr size_t kFirstEnclosing = kOwner;
constexpr size_t kMostEnclosing = kUsedHigh - kOwner + 1;
// The record of a wait, or of its end, keeps `wait_cause` in these, in the same way.
constexpr size_t kFirstOfCause = kAction;
static_assert((kShortfall - kFirstOfCause + 1) * sizeof(uint64_t) == kMaxWaitCause);

bool HasRoomForCause(const Event& event) {
  const bool of_a_wait = event.kind == EventKind::kWait || event.kind == EventKind::kGrant ||
                         event.kind == EventKind::kAdmit || event.kind == EventKind::kCancel;
  return of_a_wait && !event.failure && !event.action && !event.callback_generation;
}

constexpr uint64_t Pair(uint64_t low, uint64_t high) { return low | high << 32U; }
constexpr uint32_t Low(uint64_t word) { return static_cast<uint32_t>(word); }
constexpr uint32_t High(uint64_t word) { return static_cast<uint32_t>(word >> 32U); }

template <typename T>
void Put(Payload& payload, Word word, const T& value) {
  payload[kPresent] |= uint64_t{1} << word;
  if constexpr (std::is_same_v<T, Bytes>) {
    payload[word] = value.count();
  } else {
    payload[word] = static_cast<uint64_t>(value);
  }
}

template <typename T>
void Put(Payload& payload, Word word, const std::optional<T>& value) {
  if (value) Put(payload, word, *value);
}

bool Has(const Payload& payload, Word word) { return (payload[kPresent] >> word & 1U) != 0; }

template <typename T>
void Get(const Payload& payload, Word word, T& value) {
  value = static_cast<T>(payload[word]);
}

template <typename T>
void Get(const Payload& payload, Word word, std::optional<T>& value) {
  if (Has(payload, word)) Get(payload, word, value.emplace());
}

// Each calls `visit(word, field)` for the fields that take one whole word.
void VisitEvent(auto& event, auto visit) {
  visit(kKind, event.kind);
  visit(kMonotonic, event.monotonic_ns);
  visit(kWall, event.wall_ns);
  visit(kPid, event.pid);
  visit(kUid, event.uid);
  visit(kClient, event.client);
  visit(kGeneration, event.generation);
  visit(kAction, event.action);
  visit(kCallbackGeneration, event.callback_generation);
  visit(kBytes, event.bytes);
  visit(kHeld, event.held);
  visit(kCharge, event.charge);
  visit(kWaited, event.waited_ns);
  visit(kGrantTime, event.grant_ns);
  visit(kDuration, event.duration_ns);
}

void VisitFailure(auto& failure, auto visit) {
  visit(kSource, failure.source);
  visit(kReason, failure.reason);
  visit(kRequested, failure.requested);
  visit(kLimit, failure.limit);
  visit(kShortfall, failure.shortfall);
  if (auto& owner = failure.allocation_domain) {
    visit(kOwnerId, owner->id);
    visit(kOwnerGeneration, owner->generation);
    visit(kOwnerMember, owner->member_id);
  }
  if (auto& usage = failure.pool_usage) {
    visit(kReserved, usage->reserved_current);
    visit(kReservedHigh, usage->reserved_high);
    visit(kUsed, usage->used_current);
    visit(kUsedHigh, usage->used_high);
  }
}

}  // namespace

Payload Encode(const Event& event) {
  Payload payload{};
  const auto put = [&](Word word, const auto& field) { Put(payload, word, field); };
  VisitEvent(event, put);
  event.domain.copy(reinterpret_cast<char*>(&payload[kFieldWords]), kMaxDomainName);
  if (event.actor_pid && event.actor_uid) put(kActor, Pair(*event.actor_pid, *event.actor_uid));
  if (const auto& failure = event.failure) {
    VisitFailure(*failure, put);
    put(kAttempts, Pair(failure->callback_attempt, failure->trim_retry_count));
    if (const auto& owner = failure->allocation_domain) {
      put(kOwner, Pair(Raw(owner->kind), owner->name.size()));
    }
  } else if (const size_t count = std::min(event.enclosing_held.size(), kMostEnclosing)) {
    put(kEnclosingCount, count);
    for (size_t i = 0; i < count; ++i) {
      payload[kFirstEnclosing + i] = event.enclosing_held[i].count();
    }
  }
  if (HasRoomForCause(event)) {
    event.wait_cause.copy(reinterpret_cast<char*>(&payload[kFirstOfCause]), kMaxWaitCause);
  }
  return payload;
}

Event Decode(const Payload& payload) {
  Event event;
  const auto get = [&](Word word, auto& field) { Get(payload, word, field); };
  VisitEvent(event, get);
  const auto* name = reinterpret_cast<const char*>(&payload[kFieldWords]);
  event.domain.assign(name, strnlen(name, kMaxDomainName));
  if (Has(payload, kActor)) {
    event.actor_pid = Low(payload[kActor]);
    event.actor_uid = High(payload[kActor]);
  }
  if (Has(payload, kSource)) {
    FailureInfo& failure = event.failure.emplace();
    failure.callback_attempt = Low(payload[kAttempts]);
    failure.trim_retry_count = High(payload[kAttempts]);
    if (Has(payload, kOwner)) {
      failure.allocation_domain = {.kind = DomainKind{Low(payload[kOwner])},
                                   .name = event.domain.substr(0, High(payload[kOwner]))};
    }
    if (Has(payload, kReserved)) failure.pool_usage = PoolUsage{};
    VisitFailure(failure, get);
  } else if (Has(payload, kEnclosingCount)) {
    for (size_t i = 0; i < std::min(payload[kEnclosingCount], kMostEnclosing); ++i) {
      event.enclosing_held.emplace_back(payload[kFirstEnclosing + i]);
    }
  }
  if (HasRoomForCause(event)) {
    const auto* cause = reinterpret_cast<const char*>(&payload[kFirstOfCause]);
    event.wait_cause.assign(cause, strnlen(cause, kMaxWaitCause));
  }
  return event;
}

}  // namespace mb::ring_format
