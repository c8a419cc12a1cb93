// The events that the daemon records in each device's two ring buffers, and the subscription to new
// failures. Client reads and subscribes; membroker/events.h has the details.

#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "membroker/base.hpp"
#include "membroker/events.h"

namespace membroker {

enum class Ring : uint32_t { kFailures = MEMBROKER_RING_FAILURES, kActivity };

enum class EventKind : uint32_t {
  kFailure = MEMBROKER_EVENT_FAILURE,
  kGrant,
  kFree,
  kWait,
  kReclaim,
  kDeath,
  kAsk,
  kAnswer,
  kEviction,
  kQuarantine,
  kBufferSeal,
  kBufferOpen,
  kBufferClose,
  kBufferRemoval,
  kBufferEviction,
  kSpill,
  kRestore,
  kAdmit,
  kCancel,
};

enum class ReadState : uint32_t {
  kAvailable = MEMBROKER_READ_AVAILABLE,
  kPending,
  kOverwritten,
  kNotYetRecorded,
};

inline std::string Name(Ring ring) {
  return membroker_enum_name(MEMBROKER_ENUM_RING, static_cast<uint32_t>(ring));
}
inline std::string Name(EventKind kind) {
  return membroker_enum_name(MEMBROKER_ENUM_EVENT_KIND, static_cast<uint32_t>(kind));
}
inline std::string Name(ReadState state) {
  return membroker_enum_name(MEMBROKER_ENUM_READ_STATE, static_cast<uint32_t>(state));
}

// The fields are those of Event in membroker/v1/events.proto.
struct Event {
  uint64_t sequence = 0;
  EventKind kind{};
  uint32_t device_index = 0;
  std::optional<uint64_t> monotonic_ns;
  std::optional<uint64_t> wall_ns;
  std::optional<uint32_t> pid;
  std::optional<uint32_t> uid;
  std::optional<uint64_t> client_id;
  std::string domain;  // Empty if absent.
  std::optional<uint64_t> generation;
  std::optional<uint64_t> bytes;
  std::optional<uint64_t> held_bytes;
  std::optional<uint64_t> charge_id;
  std::optional<uint32_t> actor_pid;
  std::optional<uint32_t> actor_uid;
  std::optional<FailureInfo> failure;
  std::optional<Action> action;
  std::optional<uint64_t> callback_generation;
  std::optional<uint64_t> duration_ns;
};

struct RingBounds {
  uint64_t capacity = 0;
  std::optional<uint64_t> first_available;  // Absent while the ring is empty.
  uint64_t next_sequence = 0;
};

struct RingRead {
  ReadState state{};
  std::optional<Event> event;  // Present if it is available.
};

// The result of Subscription::Next.
struct Delivery {
  std::optional<Event> event;  // Absent if none came in time.
  uint64_t lost = 0;           // Records overwritten unread since the last delivery.
};

namespace detail {

// Absent if the library left `c` unfilled.
inline std::optional<Event> FromC(const membroker_event& c, const membroker_failure_info& failure) {
  if (c.sequence == 0) return std::nullopt;
  return Event{c.sequence,
               EventKind{c.kind},
               c.device_index,
               IfPresent(c.present, MEMBROKER_EVENT_HAS_MONOTONIC_TIME, c.monotonic_ns),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_WALL_TIME, c.wall_ns),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_PID, c.pid),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_UID, c.uid),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_CLIENT, c.client_id),
               c.domain,
               IfPresent(c.present, MEMBROKER_EVENT_HAS_GENERATION, c.generation),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_BYTES, c.bytes),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_HELD_BYTES, c.held_bytes),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_CHARGE, c.charge_id),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_ACTOR_PID, c.actor_pid),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_ACTOR_UID, c.actor_uid),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_FAILURE, FromC(failure)),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_ACTION, Action{c.action}),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_CALLBACK_GENERATION, c.callback_generation),
               IfPresent(c.present, MEMBROKER_EVENT_HAS_DURATION, c.duration_ns)};
}

}  // namespace detail

// The failure records, from its creation on, of all clients that this user may see.
class Subscription : public detail::Owner<membroker_subscription, membroker_subscription_close> {
 public:
  using Owner::Owner;

  Delivery Next(Wait wait = kForever) const {
    auto event = detail::Sized<membroker_event>();
    auto failure = detail::Sized<membroker_failure_info>();
    const auto lost = detail::Receive<uint64_t>(membroker_subscription_next, get(),
                                                detail::Nanoseconds(wait), &event, &failure);
    return {detail::FromC(event, failure), lost};
  }

  // Makes every present and later Next throw, so that its thread can end.
  void Cancel() const { detail::Check(membroker_subscription_cancel(get())); }
};

}  // namespace membroker
