#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "client/connection/strand.h"
#include "client/preload/agent/daemon/daemon_client.h"
#include "client/preload/agent/spill/copy_engine.h"
#include "client/preload/agent/spill/spill_reporter.h"

namespace mb::preload {

// Spills the process's memory when the daemon asks, and restores it for the program's next call
// that needs it. It watches the launch gate to find out when the process is idle.
//
// Invariant: the gate is closed while any chunk is away or leaving.
// Threads: any. Locks are taken in this order: `restore_mutex_`, `move_mutex_`, the
// VirtualMemory's. Ownership: never destroyed.
class Spiller {
 public:
  struct Parts {
    const Shim& shim;
    const DriverApi& cuda;
    DaemonClient& daemon;
    VirtualMemory& memory;
    ClosableSection& outside_captures;  // Can be entered while no graph capture is under way.
    ClosableSection& running;
    // Has the frameworks give up their caches, and waits briefly for that.
    std::function<void()> empty_caches;
    // Runs now and then while the process is idle.
    std::function<void()> when_idle;
  };

  explicit Spiller(Parts parts);

  // Whether the process's memory is to be made movable. That never changes.
  bool enabled() const { return enabled_; }
  bool idle() const { return idle_; }

  // Call it before the process's first allocation.
  absl::Status Start();
  // The program has allocated or freed. That is a sign of work, like a gated call.
  void OnActivity();
  // The program has freed, which may have ended a chunk that was away. It needs the memory's lock.
  void OnFreed();
  // See Interceptor::PassGate.
  CUresult PassGate();
  // The process is exiting. A spill stops after its present chunks, and no other begins.
  void Stop() { stopped_ = true; }

  // These need the memory's lock.
  Contexts& contexts() { return contexts_; }
  void OnContextEnded(CUcontext context);

 private:
  // On the watching thread.
  Instant Watch();
  void UpdateIdleness(Instant now);
  bool DiscardCopies();
  // Success if the device has no work of the program's, within a short wait.
  CUresult CheckDeviceIsIdle();

  // On the strand.
  void OnSpillNotice(const v1::Spill& notice);
  v1::SpillOutcome Spill(const v1::Spill& notice);
  bool Drain(const v1::Spill& notice);
  v1::SpillOutcome MoveOut(const v1::Spill& notice, Bytes wanted, Bytes most);

  // On the program's threads.
  CUresult RestoreAndEnter();
  // Restores the chunks that `granted` has room for, out of it.
  CUresult MoveIn(TrackedBytes& granted);

  // Counts the figures afresh, and returns them. It needs the memory's lock.
  SpillFigures Count();

  const Parts parts_;
  LaunchGate& gate_;
  const std::string why_never_movable_;
  const bool enabled_;
  Contexts contexts_;
  CopyEngine engine_;
  WakeEvent wake_;
  SpillReporter reporter_;
  const connection::Strand strand_;

  std::mutex restore_mutex_;  // One thread restores, and the others wait for it.
  std::mutex move_mutex_;     // Held to close or open the gate, and throughout a move.
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> idle_ = false;
  std::atomic<bool> recount_ = false;
  std::atomic<bool> drop_kept_ = false;
  Instant quiet_since_;  // Only for the watching thread.
};

}  // namespace mb::preload
