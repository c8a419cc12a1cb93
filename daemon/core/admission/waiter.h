#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "daemon/core/admission/bankers_check.h"
#include "daemon/core/admission/wait_causes.h"
#include "daemon/core/model/core_state.h"
#include "daemon/core/reclaim/shortage.h"

// The core's record of a request for memory that has no answer yet, and of why it waits.
namespace mb::core {

// What keeps a request from being granted.
struct Obstacle {
  FailureReason reason = FailureReason::kNoRoom;
  // The request fits, and waits only to let bursts reach their peaks. It is granted at its deadline
  // at the latest.
  bool held_for_peaks = false;
  Account* limit = nullptr;
  Bytes shortfall;
  // No reclaim could help the request before a job or an outside program has ended, so nobody is
  // asked for memory for it.
  bool hopeless = false;
  // Passes may have been skipped since `shortfall` was found. FindDeficit() gives the present one.
  bool may_be_stale = false;
  const Waiter* blocker = nullptr;  // The waiter that it queues behind, if any.
  // The process that needs the room back, if the request fits or could, and waits for that reason.
  const ClientDeviceState* kept_for = nullptr;
};

// The driver refused a request that the ledger had room for.
struct DriverRefusal {
  // Device::driver_frees at the time. The request is tried again when that moves.
  uint64_t driver_frees = 0;
  Instant retry_at{};
  std::string message;
};

// What the application asked for, before any rounding.
inline Bytes Requested(const ChargeRequest& request) {
  return request.chunks.empty() ? request.size * request.count : request.size;
}

// The least that a grant of `request` charges.
inline Bytes Needed(const ChargeRequest& request) {
  if (request.kind == ChargeKind::kReservation) return request.size;
  if (request.chunks.empty()) return RoundUp(request.size, kSegmentUnit) * request.count;
  return std::accumulate(request.chunks.begin(), request.chunks.begin() + request.count, Bytes());
}

// No grant of `request` charges more. An idle segment of twice the size may stand in for a new one.
inline Bytes MostGranted(const ChargeRequest& request) {
  if (request.kind == ChargeKind::kReservation) return std::max(request.size, request.preferred);
  if (request.chunks.empty())
    return std::max(Needed(request), RoundUp(request.preferred, kSegmentUnit)) * 2;
  return std::accumulate(request.chunks.begin(), request.chunks.end(), Bytes());
}

// A request for memory, from its arrival to its answer. It is either in the wait queue, or already
// charged and waiting for the driver to allocate.
struct Waiter {
  Rank rank() const { return {priority, place}; }

  // Every pass of the queue reads this first group of fields.
  // The account of the client's domain (for a context, the device's), and the bytes that a grant
  // would charge at least.
  Account* domain = nullptr;
  Bytes total;
  Instant deadline{};
  Obstacle obstacle;
  // The version of the limits under which the queue last checked that it can ever fit.
  uint32_t limits_checked = 0;
  // Its wait has been recorded, and reclaim knows of it.
  bool announced = false;
  bool forced = false;    // To break a deadlock, it is granted if it fits.
  bool restores = false;  // It brings spilled memory back, so only its deadline can refuse it.
  bool suspended = false;
  bool ran_out = false;  // Its arrival has been counted in Client::ran_out.
  bool movable = false;  // What it asks for can be spilled.
  // Its job is running, or the daemon is making room for it. Others of its priority come later.
  bool started = false;
  bool drains = false;     // See drain_check.h.
  bool held_back = false;  // It lacks room, and would have to queue even if it did not.
  SpillProspect prospect = SpillProspect::kNone;  // As of the latest pass.
  bool in_steps = false;                          // Likewise; see Demand.
  const Account* harder_limit = nullptr;  // The latest Demand::harder_limit that was not null.
  Instant due = kNever;                   // Demand::due, as of the latest pass.

  int32_t priority = 0;
  Instant place{};    // Its arrival, or the start of its process's climb or turn.
  Instant arrival{};  // Of its first attempt.
  Instant asked{};    // Of this attempt.
  // When a spill last stopped holding it past its deadline. Reclaim then gets its time anew.
  Instant reclaim_began{};
  Instant deadlocked_since = kNever;
  // For how long memory has been spilled for it: since when, and the total before that.
  Instant served_since = kNever;
  std::optional<Duration> served_for;
  // To break a deadlock, it may have the working set of this process while that waits too.
  const ClientDeviceState* overrides = nullptr;
  uint64_t sample = 0;  // The reading of unmanaged memory that it awaits, if any.
  std::optional<UnsafeVerdict> verdict;
  std::optional<DriverRefusal> driver_refusal;
  WaitCauses causes;

  ClientDeviceState* client_device = nullptr;
  Account* account = nullptr;  // The client's.
  // A job whose min must be bound before this request can go on (see job_binding.h). `domain`,
  // `account` and `total` are then that job's.
  Domain* binds = nullptr;
  CallId call{};
  ChargeRequest request;

  // These are set while it waits for the driver.
  Instant admitted{};
  Bytes size_before;  // SizeOf() its client.
  OrderId order{};
  std::vector<GrantedCharge> charges;
};

// The order of a wait queue. Equals stay in the order in which they came.
inline bool GoesBefore(const Waiter* a, const Waiter* b) {
  return std::tie(b->priority, b->started, a->place) < std::tie(a->priority, a->started, b->place);
}

// Whether it asks for more memory, rather than for a job's min, a context or a restore.
inline bool IsOrdinary(const Waiter& waiter) {
  return waiter.binds == nullptr && !waiter.restores && !waiter.request.for_context &&
         !waiter.request.before_context;
}

// Whether the driver would refuse `more` under `limit` if there were no broker.
inline bool RunsOutUnder(const Account& limit, Bytes more) {
  return limit.held() - limit.slack() + limit.spilled() + limit.lent() + more > limit.max();
}

// The room that the waiter's process needs before it can go on.
inline Bytes WithSpilled(const Waiter& waiter) {
  const Bytes spilled = waiter.binds == nullptr ? waiter.client_device->account.spilled() : Bytes();
  return waiter.restores ? std::max(waiter.total, spilled) : waiter.total + spilled;
}

}  // namespace mb::core
