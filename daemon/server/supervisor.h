#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"
#include "daemon/server/event_loop.h"

// What the daemon gets from systemd, and tells it. Without a supervisor, nothing here has an
// effect.
namespace mb::server {

// The path of the main socket, if the supervisor listens for the daemon; else empty. Call it before
// any inherited descriptor is closed.
std::string ActivatedSocket();

// Refuses a listener of the supervisor's that a daemon on `socket` would leave unanswered.
absl::Status CheckActivatedSockets(const std::string& socket);

// Whether the supervisor listens at `path`. The file is then its own, and outlasts the daemon.
bool IsActivated(const std::string& path);
// A non-blocking duplicate of that listener.
absl::StatusOr<UniqueFd> ActivatedListener(const std::string& path);

// The daemon's state, and its watchdog. The loop's own timer feeds that, so a core that is stuck
// gets restarted, whatever other threads do.
// Ownership: borrows the loop, and must live for as long as that runs.
// Threads: the loop's.
class Supervisor {
 public:
  explicit Supervisor(EventLoop& loop) : loop_(loop) {}

  void OnReady(const std::string& socket);
  void OnReloading() const;
  void OnReloaded(const absl::Status& outcome) const;
  void OnStopping();

 private:
  void Tell(const std::string& news) const;
  void Feed(Duration interval);

  EventLoop& loop_;
  std::string serving_;
  bool stopping_ = false;
};

}  // namespace mb::server
