// Reading what the daemon has recorded. For each device the daemon keeps two ring buffers of recent
// events: one of failures, and one of activity such as grants and frees. A program can read a
// record by its sequence number, or subscribe to new failures.

#ifndef MEMBROKER_EVENTS_H_
#define MEMBROKER_EVENTS_H_

#include "membroker/base.h"
#include "membroker/failure.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef uint32_t membroker_event_kind;
enum {
  MEMBROKER_EVENT_FAILURE = 1,
  MEMBROKER_EVENT_GRANT = 2,
  MEMBROKER_EVENT_FREE = 3,
  MEMBROKER_EVENT_WAIT = 4,
  MEMBROKER_EVENT_RECLAIM = 5,
  MEMBROKER_EVENT_DEATH = 6,
  MEMBROKER_EVENT_ASK = 7,
  MEMBROKER_EVENT_ANSWER = 8,
  MEMBROKER_EVENT_EVICTION = 9,
  MEMBROKER_EVENT_QUARANTINE = 10,
  MEMBROKER_EVENT_BUFFER_SEAL = 11,
  MEMBROKER_EVENT_BUFFER_OPEN = 12,
  MEMBROKER_EVENT_BUFFER_CLOSE = 13,
  MEMBROKER_EVENT_BUFFER_REMOVAL = 14,
  MEMBROKER_EVENT_BUFFER_EVICTION = 15,
  MEMBROKER_EVENT_SPILL = 16,
  MEMBROKER_EVENT_RESTORE = 17,
  MEMBROKER_EVENT_ADMIT = 18,
  MEMBROKER_EVENT_CANCEL = 19
};

// The bits of membroker_event.present. A field without its bit was not observed.
enum {
  MEMBROKER_EVENT_HAS_MONOTONIC_TIME = 1 << 0,
  MEMBROKER_EVENT_HAS_WALL_TIME = 1 << 1,
  MEMBROKER_EVENT_HAS_PID = 1 << 2,
  MEMBROKER_EVENT_HAS_UID = 1 << 3,
  MEMBROKER_EVENT_HAS_CLIENT = 1 << 4,
  MEMBROKER_EVENT_HAS_GENERATION = 1 << 5,
  MEMBROKER_EVENT_HAS_BYTES = 1 << 6,
  MEMBROKER_EVENT_HAS_HELD_BYTES = 1 << 7,
  MEMBROKER_EVENT_HAS_CHARGE = 1 << 8,
  MEMBROKER_EVENT_HAS_ACTOR_PID = 1 << 9,
  MEMBROKER_EVENT_HAS_ACTOR_UID = 1 << 10,
  MEMBROKER_EVENT_HAS_FAILURE = 1 << 11,  // The membroker_failure_info passed beside it is filled.
  MEMBROKER_EVENT_HAS_ACTION = 1 << 12,
  MEMBROKER_EVENT_HAS_CALLBACK_GENERATION = 1 << 13,
  MEMBROKER_EVENT_HAS_DURATION = 1 << 14
};

// The fields are those of Event in membroker/v1/events.proto.
typedef struct membroker_event {
  size_t struct_size;
  uint64_t sequence;
  uint32_t present;
  membroker_event_kind kind;
  uint32_t device_index;
  membroker_action action;
  uint64_t monotonic_ns;
  uint64_t wall_ns;
  uint32_t pid;
  uint32_t uid;
  uint64_t client_id;
  char domain[MEMBROKER_NAME_CAPACITY];  // Empty if absent.
  uint64_t generation;
  uint64_t bytes;
  uint64_t held_bytes;
  uint64_t charge_id;
  uint32_t actor_pid;
  uint32_t actor_uid;
  uint64_t callback_generation;
  uint64_t duration_ns;
} membroker_event;

typedef uint32_t membroker_ring;
enum { MEMBROKER_RING_FAILURES = 1, MEMBROKER_RING_ACTIVITY = 2 };

typedef struct membroker_ring_bounds {
  size_t struct_size;
  uint64_t capacity;
  uint64_t first_available;  // Zero, which is no sequence, while the ring is empty.
  uint64_t next_sequence;
} membroker_ring_bounds;

typedef uint32_t membroker_read_state;
enum {
  MEMBROKER_READ_AVAILABLE = 1,
  MEMBROKER_READ_PENDING = 2,
  MEMBROKER_READ_OVERWRITTEN = 3,
  MEMBROKER_READ_NOT_YET_RECORDED = 4
};

// Both read the ring's file beside the socket, so they work after the daemon has died. `event` and
// `failure` may be null, and are filled only if the record is available.
MEMBROKER_API membroker_status membroker_ring_get_bounds(membroker_client* client, int device,
                                                         membroker_ring ring,
                                                         membroker_ring_bounds* bounds);
MEMBROKER_API membroker_status membroker_ring_read(membroker_client* client, int device,
                                                   membroker_ring ring, uint64_t sequence,
                                                   membroker_read_state* state,
                                                   membroker_event* event,
                                                   membroker_failure_info* failure);

// The failure records, from now on, of all clients that this user may see.
typedef struct membroker_subscription membroker_subscription;

MEMBROKER_API membroker_status membroker_subscription_open(membroker_client* client,
                                                           membroker_subscription** subscription);

// Waits for the next record; `event->sequence` is zero if none came in time. `lost` receives how
// many were overwritten unread since the last call. `failure` and `lost` may be null.
MEMBROKER_API membroker_status membroker_subscription_next(membroker_subscription* subscription,
                                                           uint64_t wait_ns, membroker_event* event,
                                                           membroker_failure_info* failure,
                                                           uint64_t* lost);

// Makes every present and later membroker_subscription_next fail, so that its thread can end.
MEMBROKER_API membroker_status membroker_subscription_cancel(membroker_subscription* subscription);

// Accepts null.
MEMBROKER_API void membroker_subscription_close(membroker_subscription* subscription);

enum {
  MEMBROKER_ENUM_DOMAIN_KIND = 1,
  MEMBROKER_ENUM_SOURCE = 2,
  MEMBROKER_ENUM_REASON = 3,
  MEMBROKER_ENUM_ACTION = 4,
  MEMBROKER_ENUM_EVENT_KIND = 5,
  MEMBROKER_ENUM_RING = 6,
  MEMBROKER_ENUM_READ_STATE = 7
};

// A value's name as JSON has it, such as "trim_and_retry", or "unknown(n)". `type` is one of the
// constants above. Valid until this thread's next call of this function. Never null.
MEMBROKER_API const char* membroker_enum_name(uint32_t type, uint32_t value);

#ifdef __cplusplus
}
#endif

#endif  // MEMBROKER_EVENTS_H_
