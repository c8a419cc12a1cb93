#pragma once

#include <functional>
#include <memory>

#include "daemon/server/call_meter.h"
#include "daemon/server/event_loop.h"

namespace mb::server {

// Carries a connection's bytes between its client and gRPC, through a CallMeter. It takes a little
// at each turn of the loop, and no more until that has gone on, so a client that floods or does not
// read holds up only itself.
// Ownership: borrows the loop.
// Threads: the loop's.
class Relay {
 public:
  // `on_closed` runs once either end has gone, and must destroy the relay.
  Relay(EventLoop& loop, std::shared_ptr<Allotment> allotment, std::function<void()> on_closed);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  // Passes on what gRPC has already written, as far as that needs no waiting.
  ~Relay();

  // Both sockets are non-blocking.
  absl::Status Start(UniqueFd client, UniqueFd server);

 private:
  struct End {
    std::unique_ptr<EventLoop::Watch> watch;
    uint32_t awaited = 0;
  };

  void OnReady(End& end);
  // The number of bytes that it took, or nothing once `end` has gone.
  std::optional<size_t> Receive(const End& end);
  bool MayReceive(const End& end);
  std::string& Unsent(const End& end);
  bool Flush(const End& end);

  EventLoop& loop_;
  CallMeter meter_;
  std::function<void()> on_closed_;
  End client_;
  End server_;
};

}  // namespace mb::server
