#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/connection/weak_list.h"
#include "client/stream/process.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"

namespace mb::connection {

// The one thread of a process that notices closed sockets and has new ones opened. It sleeps while
// every daemon is there.
// Ownership: never destroyed. A child that was forked before any connection starts its own.
// Threads: any.
class Keeper {
 public:
  class Ward {
   public:
    virtual ~Ward() = default;
    // Runs on the keeper's thread after every wake-up, so it must not block. Returns when to run
    // again at the latest.
    virtual Instant Tend() = 0;
  };

  // Starts it, if need be.
  static absl::StatusOr<Keeper*> Get();

  void Adopt(std::weak_ptr<Ward> ward) { wards_.Add(std::move(ward)); }
  void Wake() const;
  // Wakes it once when `socket` has one of the epoll `events`. Unwatch before closing the socket.
  absl::Status Watch(int socket, uint32_t events) const;
  void Unwatch(int socket) const;

  // These two are for a ward's Tend. While the result is open, the next file that is made in the
  // folder of `path` wakes the keeper. It is empty if the system cannot tell of that.
  UniqueFd WatchFolderOf(const std::string& path);
  // How often such a file has woken it.
  uint64_t creations() const { return creations_; }

 private:
  Keeper(UniqueFd poller, UniqueFd bell) : poller_(std::move(poller)), bell_(std::move(bell)) {}
  void OpenSignals();
  [[noreturn]] void Run();

  const stream::Origin origin_;
  const UniqueFd poller_;
  const UniqueFd bell_;
  WeakList<Ward> wards_;
  UniqueFd signals_;  // Only for its own thread, and so is the count.
  uint64_t creations_ = 0;
};

}  // namespace mb::connection
