#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/preload/agent/accounting/reservation_tracker.h"
#include "client/preload/agent/base/driver_api.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/daemon/refusal_reporter.h"
#include "membroker/client.h"

namespace mb::preload {

// The agent's connection to the daemon. It has a ReservationTracker for each of this process's
// devices, and prints the lines that tell the user of waits and refusals.
// Threads: any. Ownership: never destroyed once it is made.
class DaemonClient {
 public:
  // Attaches as the MEMBROKER_ environment variables say, and waits for a daemon that is away.
  // `wake` is signalled whenever RunUpkeep should be called.
  static absl::StatusOr<DaemonClient*> Attach(const DriverApi& cuda, WakeEvent& wake);

  int device_count() const { return static_cast<int>(trackers_.size()); }
  bool Knows(CUdevice device) const { return device >= 0 && device < device_count(); }
  ReservationTracker& tracker(CUdevice device) { return *trackers_[device]; }

  // Follows the present daemon, also after a restart. It makes no call to the daemon.
  AgentTiming timing() const;

  // Until when a request that begins now may wait.
  Instant Deadline() const { return After(SystemClock().Now(), wait_); }

  // Adds `size` to `tracked`, or reports the refusal and returns false. `request` is the size that
  // the program asked for, for that report.
  bool Take(CUdevice device, Bytes size, Bytes request, Instant deadline, TrackedBytes& tracked);
  // The driver has served `request`, so an earlier refusal of it need not be mentioned.
  void OnAllocated(Bytes request) { refusals_.OnGranted(request); }

  // For a request that the daemon granted and the driver then had no memory for. Pauses, has the
  // daemon reclaim memory, and returns whether to try the driver again. The request must hold no
  // TrackedBytes meanwhile.
  bool AwaitDriver(CUdevice device, Bytes request, Instant deadline);

  // Subscribes to the daemon's requests for idle memory. For each, `on_pressure` runs on a thread
  // of the library, after the device's tracker has given its slack back. The daemon gets its answer
  // when `on_pressure` returns.
  absl::Status HandlePressureWith(std::function<void(CUdevice)> on_pressure);

  // Gives back the slack and prints the lines that are due. Returns when to call again.
  Instant RunUpkeep();

  // The main thread is about to exit. The waiting requests of all other threads are refused, and
  // their later ones do not wait.
  void EndWaits() { exiting_ = true; }

  // The process is exiting. Prints any refusal that was held back, and gives no more memory back.
  void Freeze();

 private:
  class LibraryReservation;

  // `indexes` are the daemon's, for each of this process's devices.
  DaemonClient(const std::vector<std::optional<uint32_t>>& indexes, WakeEvent& wake,
               membroker_client* client, Duration wait);
  // Why the calling thread must not wait, or null.
  const char* WhyNotWait() const;
  void OnPressure(uint32_t daemon_index, Bytes wanted);
  void ReportRefusal(CUdevice device, Bytes request, const RefusalMessage& refusal);
  void AnnounceDaemonAway();
  Instant AnnounceWait(Instant since, Instant now);

  WakeEvent& wake_;
  membroker_client* const client_;
  const Duration wait_;
  std::atomic<bool> exiting_ = false;
  std::vector<std::unique_ptr<LibraryReservation>> reservations_;
  std::vector<std::unique_ptr<ReservationTracker>> trackers_;
  std::function<void(CUdevice)> on_pressure_;
  RefusalReporter refusals_;
  std::atomic<bool> wait_announced_;
};

}  // namespace mb::preload
