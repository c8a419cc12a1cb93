#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "absl/functional/function_ref.h"
#include "client/memory/reservation.h"
#include "client/preload/agent/accounting/reservation_tracker.h"
#include "membroker/client.h"

namespace mb::preload {

// The calls to the daemon about one of this process's devices, over the client library. The
// reservation is made at the first request, so that a device which the program only lists is left
// alone. Threads: any.
class LibraryReservation final : public DaemonReservation {
 public:
  // Says why the calling thread must not wait, or returns null.
  using WhyNotWait = std::function<const char*()>;

  // `index` is the daemon's for the device. Without one, every request is refused. `wake` is
  // signalled when the daemon falls silent.
  LibraryReservation(membroker_client* client, std::optional<uint32_t> index,
                     WhyNotWait why_not_wait, WakeEvent& wake)
      : client_(client), index_(index), why_not_wait_(std::move(why_not_wait)), wake_(wake) {}

  std::optional<uint32_t> index() const { return index_; }

  GrowResult Grow(Bytes by, Bytes preferred, Duration wait, bool driver_refused) override;
  GrowResult GrowToRestore(Bytes by, Bytes least, Duration wait, bool driver_refused) override;
  void Shrink(Bytes by, Bytes slack_left) override;
  std::optional<JobUsage> GetUsage() override;

  // See memory::AwaitRoomForContext. Returns nothing when the driver is worth trying again.
  std::optional<RefusalMessage> AwaitRoomForContext(Duration wait);

  // Once the daemon has left GetUsage unanswered, that returns at once until Probe gets an answer.
  bool daemon_silent() const { return silent_; }
  void Probe(Duration timeout) { AskForUsage(timeout); }

 private:
  // Calls `request` with `wait`, and ends the wait as soon as `why_not_wait_` has a reason,
  // but not within `uninterrupted`.
  std::optional<RefusalMessage> Await(Duration wait,
                                      absl::FunctionRef<membroker_status(Duration)> request,
                                      Duration uninterrupted = {}) const;
  // Grows the reservation, which it makes first if it does not exist.
  GrowResult Request(memory::Reservation::Growth growth, Duration uninterrupted);
  absl::Status Open();
  std::optional<JobUsage> AskForUsage(Duration timeout);

  membroker_client* const client_;
  const std::optional<uint32_t> index_;
  const WhyNotWait why_not_wait_;
  WakeEvent& wake_;
  std::atomic<bool> silent_ = false;
  std::mutex mutex_;
  std::unique_ptr<memory::Reservation> reservation_;
};

}  // namespace mb::preload
