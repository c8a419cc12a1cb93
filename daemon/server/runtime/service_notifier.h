#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/server/runtime/event_loop.h"

namespace mb::server {

// Tells systemd that the daemon is ready, reloading or stopping, and pings systemd's watchdog. The
// pings come from a timer of the event loop, so a daemon whose core is stuck gets restarted,
// whatever its other threads do. Without systemd it has no effect.
// Ownership: borrows the loop, and must live for as long as the loop runs.
// Threads: only the event loop's.
class ServiceNotifier {
 public:
  explicit ServiceNotifier(EventLoop& loop) : loop_(loop) {}

  void OnReady(const std::string& socket);
  void OnReloading() const;
  void OnReloaded(const absl::Status& outcome) const;
  void OnStopping();

 private:
  void Notify(const std::string& message) const;
  void PingWatchdogEvery(Duration interval);

  EventLoop& loop_;
  std::string serving_;
  bool stopping_ = false;
};

}  // namespace mb::server
