#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/server/event_loop.h"

namespace mb::server {

// How a connection came in: by the main socket, which is the default, or by a listener.
struct Door {
  uint64_t id = 0;
  std::string domain;
};

// Accepts the connections of one socket for each door. It keeps a few descriptors spare, so that a
// daemon that has run out can still tell a caller so, and pauses when those are gone too.
// Ownership: borrows the loop, and must live for as long as that runs.
// Threads: the loop's.
class Acceptor {
 public:
  // The socket is non-blocking. `scarce` means that it was only accepted thanks to the spares.
  using Handler = std::function<void(UniqueFd socket, const Door& door, bool scarce)>;

  Acceptor(EventLoop& loop, Handler handler) : loop_(loop), handler_(std::move(handler)) {}

  // Replaces the door's socket, if it has one.
  absl::Status Start(UniqueFd listener, const Door& door);
  bool Accepts(const Door& door) const { return listeners_.contains(door.id); }
  void Stop(const Door& door) { listeners_.erase(door.id); }
  void Stop() { listeners_.clear(); }

 private:
  void Accept(const Door& door);
  bool HoldSpares(size_t count);
  void Complain(int error);

  EventLoop& loop_;
  Handler handler_;
  std::map<uint64_t, std::unique_ptr<EventLoop::Watch>> listeners_;
  std::vector<UniqueFd> spares_;
  Instant next_complaint_;
};

}  // namespace mb::server
