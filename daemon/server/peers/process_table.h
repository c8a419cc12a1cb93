#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>

#include "daemon/core/api/messages.h"
#include "daemon/server/runtime/event_loop.h"

namespace mb::server {

// Gives each process that connects an id for its whole life, and reports its death. A process has
// died once all of its threads are gone, and with them its use of the GPU. Only then may its memory
// be reused.
// Ownership: borrows the loop, and must live for as long as the loop runs.
// Threads: only the event loop's.
class ProcessTable {
 public:
  enum class Method {
    kPidfd,    // Falls back to polling where the kernel or a sandbox has no pidfds.
    kPolling,  // Reads /proc/PID/stat, and tells a reused pid by its start time.
  };
  using OnDeath = std::function<void(core::ProcessId)>;

  ProcessTable(EventLoop& loop, OnDeath on_death, Method method = Method::kPidfd)
      : loop_(loop), on_death_(std::move(on_death)), method_(method) {}

  // Returns the id of the process at the other end of a Unix socket. It may first report the death
  // of an earlier process that had the same pid.
  absl::StatusOr<core::ProcessId> Identify(int socket);

  // Starts watching a process that an earlier daemon knew since this boot, and returns a new id for
  // it. If the process has died, PidOf() is zero for that id, as it is for one from NewId().
  core::ProcessId Adopt(const core::Peer& peer);
  core::ProcessId NewId() { return core::ProcessId{++last_id_}; }
  // The process's start time, for core::Peer::started; zero if it is unknown.
  uint64_t StartOf(core::ProcessId process) const;

  bool IsWatching(pid_t pid) const { return by_pid_.contains(pid); }
  // Zero once the process's death has been reported.
  pid_t PidOf(core::ProcessId process) const;

  // Whether the process's pid in its own namespace is the same number as the daemon's.
  bool HasOurPid(core::ProcessId process) const;

  // Never reaches a later process with the same pid. Signalling a dead process is no error.
  absl::Status Signal(core::ProcessId process, int signal) const;

 private:
  struct Process {
    pid_t pid = 0;
    std::unique_ptr<EventLoop::Watch> pidfd;  // Null if it is polled.
    uint64_t start_time = 0;                  // Only if it is polled.
    // Set for an adopted process whose start time is hidden, and whose pid may be another process's
    // by now.
    std::optional<uid_t> expected_uid;
    mutable std::optional<bool> has_our_pid;  // Absent until it has been read.
  };

  static bool HasDied(const Process& process);
  static absl::StatusOr<uint64_t> ReadStart(const Process& process);
  // `socket` is one of the process's, or negative.
  absl::StatusOr<Process> StartWatching(int socket, pid_t pid, core::ProcessId id);
  void ReportDeath(core::ProcessId id);
  void PollSoon();
  void Poll();

  EventLoop& loop_;
  OnDeath on_death_;
  Method method_;
  std::map<core::ProcessId, Process> processes_;
  std::unordered_map<pid_t, core::ProcessId> by_pid_;
  uint64_t last_id_ = 0;
  bool poll_due_ = false;
};

}  // namespace mb::server
