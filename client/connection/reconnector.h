#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection/weak_list.h"
#include "client/stream/process_lifetime.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"

namespace mb::connection {

// The one thread in a process that notices when a daemon's socket closes, and drives the
// reconnecting of every Connection. It sleeps while all daemons are there.
// Ownership: never destroyed. A child that was forked before any connection starts its own.
// Threads: any.
class Reconnector {
 public:
  class Reconnectable {
   public:
    virtual ~Reconnectable() = default;
    // Runs on the reconnector's thread after every wake-up, so it must not block. Returns when to
    // run again at the latest.
    virtual Instant AdvanceReconnect() = 0;
  };

  // The process's reconnector, which the first call starts.
  static absl::StatusOr<Reconnector*> Get();

  void Register(std::weak_ptr<Reconnectable> connection) {
    connections_.Add(std::move(connection));
  }
  void Wake() const;
  // Wakes the thread once when `socket` has one of the epoll `events`. Unwatch before closing the
  // socket.
  absl::Status Watch(int socket, uint32_t events) const;
  void Unwatch(int socket) const;

  // These two may be called only from AdvanceReconnect. While the result is open, the next file
  // that is made in the folder of `path`, such as a new daemon's socket, wakes the thread. The
  // result is empty if the system cannot watch the folder.
  UniqueFd WatchFolderOf(const std::string& path);
  // How often such a new file has woken the thread.
  uint64_t creations() const { return creations_; }

 private:
  Reconnector(UniqueFd poller, UniqueFd wake_fd)
      : poller_(std::move(poller)), wake_fd_(std::move(wake_fd)) {}
  void OpenSignals();
  [[noreturn]] void Run();

  const stream::ForkDetector fork_detector_;
  const UniqueFd poller_;
  const UniqueFd wake_fd_;
  WeakList<Reconnectable> connections_;
  UniqueFd signals_;  // This and `creations_` are only for the reconnector's thread.
  uint64_t creations_ = 0;
};

}  // namespace mb::connection
