#pragma once

#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/safety.h"
#include "daemon/core/state.h"

namespace mb::core {

// What keeps a request from being granted.
struct Obstacle {
  FailureReason reason = FailureReason::kNoRoom;
  // It fits, and only a declared peak holds it back, so it is granted at its deadline.
  bool safety = false;
  Account* limit = nullptr;
  Bytes shortfall;
  // It would not fit even if every holder left, but may once an outside program or a job's
  // guarantee has gone. So it only waits: nobody is held back or asked for memory on its account.
  bool hopeless = false;
  const Waiter* blocker = nullptr;  // The waiter that it queues behind, if any.
};

// The driver refused a request that the ledger had room for.
struct DriverRefusal {
  uint64_t returns = 0;  // Device::returns at the time; it is tried again when that moves.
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

// A request for memory, from its arrival to its answer. It is either in the wait queue, or charged
// and waiting for the driver.
struct Waiter {
  // Every pass of the queue reads these.
  Account* domain = nullptr;
  Bytes total;
  Instant blocks_from{};  // When later requests may no longer pass it.
  Instant deadline{};
  Obstacle obstacle;
  uint32_t limits_checked = 0;
  bool announced = false;
  bool forced = false;  // To break a deadlock, it is granted if it fits.

  int32_t priority = 0;
  Instant arrival{};  // Of its first attempt.
  Instant asked{};    // Of this attempt.
  Instant deadlocked_since = kNever;
  uint64_t sample = 0;  // The reading of unmanaged memory that it awaits, if any.
  std::optional<Danger> danger;
  std::optional<DriverRefusal> driver_refusal;

  Stake* stake = nullptr;
  Account* account = nullptr;  // The stake's.
  // The job whose min it waits for first. `domain`, `account` and `total` are then that job's.
  Domain* binds = nullptr;
  CallId call{};
  ChargeRequest request;

  // While it waits for the driver.
  Instant admitted{};
  OrderId order{};
  std::vector<GrantedCharge> charges;
};

}  // namespace mb::core
