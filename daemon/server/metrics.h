#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/core/broker.h"
#include "daemon/server/event_loop.h"
#include "daemon/server/http_server.h"

namespace mb::server {

// Serves /metrics and /healthz. The core's thread only counts records and copies its state out; all
// formatting and all I/O are on the HTTP server's threads.
// Ownership: borrows its arguments, and must live for as long as the loop runs.
// Threads: the loop's.
class Metrics {
 public:
  using LostRecords = std::function<uint64_t(RingKind)>;

  Metrics(EventLoop& loop, const core::Broker& broker, const std::vector<core::DeviceSpec>& devices,
          LostRecords lost);
  Metrics(const Metrics&) = delete;
  Metrics& operator=(const Metrics&) = delete;
  ~Metrics() { Stop(); }

  // Listens on `address`, and returns the step that makes it the only one; absent means none.
  // Dropping that step instead leaves everything as it was.
  absl::StatusOr<std::function<void()>> Prepare(const std::optional<ListenAddress>& address);
  // Zero while nothing is served.
  uint16_t port() const { return server_ ? server_->address().port : 0; }
  // For good.
  void Stop();

  // Counts even while nothing is served, so the totals are always since the daemon's start.
  void Count(RingKind ring, const Event& event);

 private:
  class Desk;
  struct PortChange;

  void TakeSnapshot();
  void ForgetEndedDomains();

  EventLoop& loop_;
  const core::Broker& broker_;
  const std::vector<core::DeviceSpec>& devices_;
  LostRecords lost_;
  const uint64_t started_ns_ = SystemClock().WallNanos();
  std::shared_ptr<Desk> desk_;
  std::optional<ListenAddress> address_;
  std::unique_ptr<HttpServer> server_;
  Instant next_snapshot_;
  // By device, then by domain. Jobs and removed domains are dropped from time to time.
  std::vector<std::map<std::string, uint64_t>> refusals_;
  size_t new_names_ = 0;
};

}  // namespace mb::server
