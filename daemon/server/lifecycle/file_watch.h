#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "daemon/server/lifecycle/socket_claim.h"
#include "daemon/server/runtime/event_loop.h"

namespace mb::server {

// Notices when the daemon's files beside its socket are deleted or replaced, and runs the repairs
// that make them again. It first takes the socket's lock again, and writes nothing in a folder
// where it cannot get that lock.
//
// It polls, because inotify does not report a parent folder that is renamed or mounted over, and a
// user's inotify instances may all be taken.
// Ownership: borrows the loop and the claim, and must live for as long as the loop runs.
// Threads: only the event loop's.
class FileWatch {
 public:
  // Makes again whichever of its files are not in place. It runs only while the lock is held.
  using Repair = std::function<absl::Status()>;
  // Called once if another daemon has taken the socket path.
  using Displaced = std::function<void(const absl::Status& why)>;

  FileWatch(EventLoop& loop, SocketClaim& claim, Displaced displaced)
      : loop_(loop), claim_(claim), on_displaced_(std::move(displaced)) {}

  // Repairs run in the order in which they were added.
  void Add(Repair repair) { repairs_.push_back({std::move(repair)}); }
  void Start();
  // No repair runs after this.
  void Stop() { repairs_.clear(); }

  // Whether the daemon has the lock, after taking it again if its file was lost. Call it before
  // every write into the socket's folder.
  bool EnsureLock();
  // Not OK once another daemon has taken the socket path. This daemon must then grant nothing more.
  const absl::Status& displaced() const { return displaced_; }

 private:
  struct Entry {
    Repair repair;
    absl::Status logged;
  };

  EventLoop& loop_;
  SocketClaim& claim_;
  const Displaced on_displaced_;
  std::vector<Entry> repairs_;
  absl::Status lock_problem_;
  absl::Status displaced_;
};

// Logs that `path` was deleted or replaced, and has been made again.
void LogRestoredFile(const std::string& path);

}  // namespace mb::server
