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
    if (!check.watch) check.watch.emplace();
    check.watch->Arm();
    check.ended = check.why_not_wait();
    return check.ended != nullptr ? 1 : 0;
  }

  const LibraryReservation::WhyNotWait& why_not_wait;
  std::optional<InterruptWatch> watch;  // Most requests are answered before the first check.
  const char* ended = nullptr;
};

}  // namespace

std::optional<RefusalMessage> LibraryReservation::Await(
    Duration wait, absl::FunctionRef<membroker_status(Duration)> request) const {
  if (!index_) return RefusalMessage{kUnknownGpu, true};
  if (why_not_wait_() != nullptr) {
    return request(Duration()) == MEMBROKER_OK ? std::nullopt : std::optional(LastRefusal());
  }
  WaitCheck check{why_not_wait_};
  const membroker_interrupt_check before =
      membroker_set_interrupt_check({WaitCheck::Interrupted, &check});
  const membroker_status status = request(wait);
  membroker_set_interrupt_check(before);
  if (status == MEMBROKER_OK) return std::nullopt;
  return check.ended != nullptr ? RefusalMessage{check.ended} : LastRefusal();
}

DaemonReservation::GrowResult LibraryReservation::Grow(Bytes by, Bytes preferred, Duration wait,
                                                       bool driver_refused) {
  const Instant began = Now();
  uint64_t granted = 0;
  std::optional<RefusalMessage> refusal = Await(wait, [&](Duration left) {
    const Instant deadline = After(began, left);
    membroker_status status = Open();
    if (status != MEMBROKER_OK) {
      while (status == MEMBROKER_ERROR_NO_DAEMON && Now() < deadline) status = Open();
      if (status != MEMBROKER_OK) return status;
      if (deadline != kNever) left = std::max(deadline - Now(), Duration());
    }
    membroker_grow_options options{sizeof options, static_cast<uint64_t>(left.count()),
                                   preferred.count()};
    if (driver_refused) options.flags = MEMBROKER_GROW_DRIVER_REFUSED;
    return membroker_reservation_grow_ahead(handle_, by.count(), &options, &granted);
  });
  if (refusal) return {.refusal = std::move(refusal)};
  Debug("grow %d MiB, got %d MiB after %d us", by.count() >> 20, granted >> 20,
        (Now() - began).count() / 1000);
  return {Bytes(granted)};
}

std::optional<RefusalMessage> LibraryReservation::AwaitRoomForContext(Duration wait) {
  return Await(wait, [&](Duration left) {
    return abi::Guard(
        [&] { return memory::AwaitRoomForContext(*client_->client, index_.value_or(0), left); });
  });
}

void LibraryReservation::Shrink(Bytes by, Bytes slack_left) {
  if (membroker_reservation_shrink_to_slack(handle_, by.count(), slack_left.count()) !=
      MEMBROKER_OK) {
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

membroker_status LibraryReservation::Open() {
  const std::lock_guard lock(mutex_);
  if (handle_ != nullptr) return MEMBROKER_OK;
  return membroker_reservation_create_empty(client_, MEMBROKER_DAEMON_DEVICE(index_.value_or(0)),
                                            &handle_);
}

}  // namespace mb::preload
