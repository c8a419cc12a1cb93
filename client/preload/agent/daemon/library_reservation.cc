#include "client/preload/agent/daemon/library_reservation.h"

#include <algorithm>

#include "client/abi/handles.h"
#include "client/memory/reservation.h"
#include "client/preload/agent/base/interrupt_watch.h"
#include "client/preload/agent/base/log.h"
#include "client/preload/agent/base/now.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/daemon/daemon_wait.h"
#include "membroker/failure.h"
#include "membroker/interrupt.h"
#include "membroker/pool.h"

namespace mb::preload {
namespace {

const char* const kUnknownGpu =
    "the daemon does not manage this GPU, so it cannot hold the job to its cap there; "
    "`membroker doctor` says why";

RefusalMessage LastRefusal() {
  membroker_failure_info failure = MEMBROKER_INIT(membroker_failure_info);
  const bool refused = membroker_last_failure(&failure) == MEMBROKER_OK;
  return {membroker_last_error(), !refused || failure.reason == MEMBROKER_REASON_NEVER_FITS ||
                                      failure.reason == MEMBROKER_REASON_UNHEALTHY};
}

// The library's interrupt check during one wait.
struct WaitCheck {
  static int32_t Interrupted(void* user) {
    WaitCheck& check = *static_cast<WaitCheck*>(user);
    if (Now() < check.not_before) return 0;
    if (!check.watch) check.watch.emplace();
    check.watch->Arm();
    check.ended = check.why_not_wait();
    return check.ended != nullptr ? 1 : 0;
  }

  const LibraryReservation::WhyNotWait& why_not_wait;
  Instant not_before;
  std::optional<InterruptWatch> watch;  // Most requests are answered before the first check.
  const char* ended = nullptr;
};

}  // namespace

std::optional<RefusalMessage> LibraryReservation::Await(
    Duration wait, absl::FunctionRef<membroker_status(Duration)> request,
    Duration uninterrupted) const {
  if (!index_) return RefusalMessage{kUnknownGpu, true};
  if (uninterrupted == Duration() && why_not_wait_() != nullptr) {
    return request(Duration()) == MEMBROKER_OK ? std::nullopt : std::optional(LastRefusal());
  }
  WaitCheck check{why_not_wait_, Now() + uninterrupted};
  const membroker_interrupt_check before =
      membroker_set_interrupt_check({WaitCheck::Interrupted, &check});
  const membroker_status status = request(wait);
  membroker_set_interrupt_check(before);
  if (status == MEMBROKER_OK) return std::nullopt;
  return check.ended != nullptr ? RefusalMessage{check.ended} : LastRefusal();
}

DaemonReservation::GrowResult LibraryReservation::Grow(Bytes by, Bytes preferred, Duration wait,
                                                       bool driver_refused) {
  return Request({.by = by,
                  .wait = wait,
                  .preferred = preferred,
                  .slack = Bytes(),
                  .driver_refused = driver_refused},
                 Duration());
}

DaemonReservation::GrowResult LibraryReservation::GrowToRestore(Bytes by, Bytes least,
                                                                Duration wait,
                                                                bool driver_refused) {
  return Request({.by = by, .wait = wait, .driver_refused = driver_refused, .restore_least = least},
                 AgentTiming::kUninterruptedRestore);
}

DaemonReservation::GrowResult LibraryReservation::Request(memory::Reservation::Growth growth,
                                                          Duration uninterrupted) {
  const Instant began = Now();
  Bytes granted;
  const auto grow = [&]() -> absl::Status {
    const Instant deadline = After(began, growth.wait);
    absl::Status opened = Open();
    if (!opened.ok()) {
      while (connection::ReplyLost(opened) && Now() < deadline) opened = Open();
      MB_RETURN_IF_ERROR(opened);
      if (deadline != kNever) growth.wait = std::max(deadline - Now(), Duration());
    }
    MB_ASSIGN_OR_RETURN(granted, reservation_->Grow(growth));
    return absl::OkStatus();
  };
  std::optional<RefusalMessage> refusal = Await(
      growth.wait,
      [&](Duration wait) {
        growth.wait = wait;
        return abi::Guard(grow);
      },
      uninterrupted);
  if (refusal) return {.refusal = std::move(refusal)};
  Debug("grow %d MiB, got %d MiB after %d us", growth.by.count() >> 20, granted.count() >> 20,
        (Now() - began).count() / 1000);
  return {granted};
}

std::optional<RefusalMessage> LibraryReservation::AwaitRoomForContext(Duration wait) {
  return Await(wait, [&](Duration left) {
    return abi::Guard(
        [&] { return memory::AwaitRoomForContext(*client_->client, index_.value_or(0), left); });
  });
}

void LibraryReservation::Shrink(Bytes by, Bytes slack_left) {
  if (abi::Guard([&] { return reservation_->Shrink(by, slack_left); }) != MEMBROKER_OK) {
    Debug("cannot shrink: %s", membroker_last_error());
  } else if (!by.zero()) {
    Debug("shrink %d MiB, keeping %d MiB of slack", by.count() >> 20, slack_left.count() >> 20);
  }
}

std::optional<JobUsage> LibraryReservation::GetUsage() {
  return silent_ ? std::nullopt : AskForUsage(AgentTiming::kQueryTimeout);
}

std::optional<JobUsage> LibraryReservation::AskForUsage(Duration timeout) {
  if (!index_) return std::nullopt;
  membroker_usage usage = MEMBROKER_INIT(membroker_usage);
  const membroker_status status = CallWithin(timeout, [&] {
    return membroker_client_get_usage(client_, MEMBROKER_DAEMON_DEVICE(*index_), &usage);
  });
  const bool silent = DaemonWasAway(status);
  if (!silent_.exchange(silent) && silent) wake_.Signal();
  if (status != MEMBROKER_OK) return std::nullopt;
  return JobUsage{Bytes(usage.limit_bytes), Bytes(usage.domain_used_bytes),
                  Bytes(usage.held_bytes) + Bytes(usage.free_bytes), Bytes(usage.capacity_bytes)};
}

absl::Status LibraryReservation::Open() {
  const std::lock_guard lock(mutex_);
  if (reservation_) return absl::OkStatus();
  auto made = std::make_unique<memory::Reservation>(client_->client, index_.value_or(0));
  MB_RETURN_IF_ERROR(made->MakeEmpty());
  reservation_ = std::move(made);
  return absl::OkStatus();
}

}  // namespace mb::preload
