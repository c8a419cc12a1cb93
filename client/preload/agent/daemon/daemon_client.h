#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/preload/agent/accounting/known_shortage.h"
#include "client/preload/agent/accounting/reservation_tracker.h"
#include "client/preload/agent/base/driver_api.h"
#include "client/preload/agent/base/timing.h"
#include "client/preload/agent/daemon/library_reservation.h"
#include "client/preload/agent/daemon/refusal_reporter.h"
#include "common/os/job_environment.h"
#include "membroker/client.h"

namespace mb::preload {

// The agent's connection to the daemon. It has a ReservationTracker for each of this process's
// devices, and prints the lines that tell the user of waits and refusals.
// Threads: any. Ownership: never destroyed once it is made.
class DaemonClient {
 public:
  // Attaches to the process's job, and waits for a daemon that is away.
  // `wake` is signalled whenever RunUpkeep should be called.
  static absl::StatusOr<DaemonClient*> Attach(const DriverApi& cuda, WakeEvent& wake);

  int device_count() const { return static_cast<int>(devices_.size()); }
  // False if calls on the device go straight to the driver. That is so for an ordinal that names no
  // device, and in a job without a cap for a GPU that the daemon does not manage.
  bool Knows(CUdevice device) const {
    return device >= 0 && device < device_count() && devices_[device]->accounted;
  }
  ReservationTracker& tracker(CUdevice device) { return devices_[device]->tracker; }
  // Whether the job or a domain over it has a `max` below the device's budget.
  bool HasCap(CUdevice device);

  // Follows the present daemon, also after a restart. It makes no call to the daemon.
  AgentTiming timing() const;

  // The wait of one of the program's calls, which may take several requests to the daemon.
  struct Wait {
    Instant began;
    Instant deadline;  // If the user has chosen no wait, the daemon may keep a request beyond it.
  };
  // For a call that needs `size`. The deadline is in the past if the call would wait for a shortage
  // that an earlier one has waited for in vain.
  Wait BeginWait(CUdevice device, Bytes size);

  // Adds `size` to `tracked`, or reports the refusal and returns false. `request` is the size that
  // the program asked for, for that report.
  bool Take(CUdevice device, Bytes size, Bytes request, Wait& wait, TrackedBytes& tracked,
            Mobility mobility = Mobility::kUnmovable);
  // The driver has served `request`, so an earlier refusal of it need not be mentioned.
  void OnAllocated(Bytes request) { refusals_.OnGranted(request); }

  // For a request that the daemon granted and the driver then had no memory for. Pauses, has the
  // daemon reclaim memory, and returns whether to try the driver again. The request must hold no
  // TrackedBytes meanwhile.
  bool AwaitDriver(CUdevice device, Bytes request, Wait& wait,
                   Mobility mobility = Mobility::kUnmovable);

  // The same, for a context that the driver has had no room for, or `what` else it makes for
  // itself.
  bool AwaitRoomForContext(CUdevice device, Wait& wait, const char* what = "a context");
  // Waits until the daemon admits the first context, and has it look at the device anew while that
  // is being made. Returns false if the context is refused.
  bool BeforeContext(CUdevice device);
  // The program has a context on the device. Says once if its memory there goes uncharged.
  void OnContext(CUdevice device);

  // Whether the daemon may ask this process to spill.
  bool MaySpill() const;
  // `on_notice` gets the notices about spilling if the process `offers` that, and an empty one
  // whenever the daemon may have forgotten the process's figures. It must not block.
  void HandleSpillsWith(bool offers, std::function<void(const v1::Notice&)> on_notice);
  // Sends it, unless the process has never used the device. False if the daemon has not answered.
  bool UpdateSpill(CUdevice device, v1::UpdateSpillRequest request);
  // A restore has a deadline only if the user has chosen a wait.
  Wait BeginRestoreWait() const;
  // As Take, for ReservationTracker::TakeToRestore on the first device.
  bool TakeToRestore(Bytes size, Bytes least, const Wait& wait, bool driver_refused,
                     TrackedBytes& tracked);

  // Subscribes to the daemon's requests for idle memory. For each, `on_pressure` runs on a thread
  // of the library, after the device's tracker has given its slack back. The daemon gets its answer
  // when `on_pressure` returns, which it must do by `answer_by`.
  using OnPressureFunction = std::function<void(CUdevice, Instant answer_by)>;
  absl::Status HandlePressureWith(OnPressureFunction on_pressure);

  // All that the waiters lacked at the latest such request, of which this process owes a part.
  Bytes Shortfall(CUdevice device) const;

  struct InterruptHooks {
    // Whether the program's handler of SIGINT is sure to abandon the call that waits.
    std::function<bool()> sigint_raises;
    // Runs on the main thread when a signal has made one of its calls fail.
    std::function<void()> on_interrupted;
  };
  void HandleInterruptsWith(InterruptHooks hooks) { interrupt_hooks_ = std::move(hooks); }

  // `measure` gives the unused memory of the program's caches, by device, whenever someone asks for
  // the status. It runs on a thread of the library.
  void ReportCachesWith(std::function<std::vector<Bytes>()> measure);

  // Gives back the slack and prints the lines that are due. Returns when to call again.
  Instant RunUpkeep();

  // The main thread is about to exit. The waiting requests of all other threads are refused, and
  // their later ones do not wait.
  void EndWaits() { exiting_ = true; }

  // The process is exiting. Prints any refusal that was held back, and gives no more memory back.
  void Freeze();

 private:
  // What is kept for each of this process's devices.
  struct Device {
    Device(DaemonClient& daemon, std::optional<uint32_t> index);

    LibraryReservation reservation;
    ReservationTracker tracker;
    KnownShortage shortage;
    Bytes budget = Bytes::Unlimited();
    bool accounted = true;
    std::atomic<bool> mentioned = false;
    std::atomic<bool> had_context = false;
    std::atomic<Instant> context_waiting_since = kNever;
  };

  DaemonClient(JobEnvironment job, WakeEvent& wake, membroker_client* client,
               std::optional<Duration> chosen_wait);
  // Finds the daemon's device for each of this process's, and reads the job's limits.
  absl::Status AddDevices(const std::vector<CUuuid>& uuids);

  // Why the calling thread must not wait, or null.
  const char* WhyNotWait() const;
  // Asks the hook once for each SIGINT.
  bool SigintRaises() const;
  void OnPressure(uint32_t daemon_index, Bytes wanted);
  // "`what` on device N". N is the daemon's index, as in all messages, if it manages the device.
  std::string Describe(std::string_view what, CUdevice device) const;
  // `request` is the size that the program asked for, if any, and `what` is that in words.
  void OnRefused(CUdevice device, Bytes request, const std::string& what,
                 const RefusalMessage& refusal, const Wait& wait);
  // Waits for the daemon's answer to `request`, which is about a context or `what` else the driver
  // makes for itself. False if it is refused.
  using ContextRequest = std::optional<RefusalMessage> (LibraryReservation::*)(Duration);
  bool AskForContext(CUdevice device, ContextRequest request, Wait& wait, const char* what);
  // The daemon has granted a request that was made at `asked`.
  void OnGranted(Instant asked, Wait& wait) const;
  // Sleeps a little, and longer as a wait goes on. False if the wait is over instead.
  bool PauseBeforeDriverRetry(const Wait& wait);
  Instant AnnounceWait(Instant since, Instant now);

  const JobEnvironment job_;
  WakeEvent& wake_;
  membroker_client* const client_;
  const Duration wait_;
  const bool default_wait_;  // No user has chosen `wait_`.
  std::atomic<bool> exiting_ = false;
  std::vector<std::unique_ptr<Device>> devices_;
  OnPressureFunction on_pressure_;
  InterruptHooks interrupt_hooks_;
  mutable std::mutex sigint_mutex_;  // For the next two.
  mutable Instant judged_sigint_{};
  mutable bool sigint_raises_ = false;
  RefusalReporter refusals_;
  std::atomic<bool> wait_announced_;
  bool pause_announced_ = false;  // Only for RunUpkeep.
};

}  // namespace mb::preload
