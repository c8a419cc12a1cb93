#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/server/runtime/event_loop.h"

// Accepts connections on the daemon's listening sockets.
namespace mb::server {

// The socket through which a connection came in: the daemon's main socket, which is the default
// value, or the listener of `domain`.
struct EntryPoint {
  uint64_t id = 0;
  std::string domain;
};

// Accepts connections on one listening socket for each entry point. It keeps a few descriptors
// spare, so that a daemon that has run out can still tell a caller so, and pauses when the spares
// are gone too.
// Ownership: borrows the loop, and must live for as long as the loop runs.
// Threads: only the event loop's.
class Acceptor {
 public:
  // Gets each new connection, which is non-blocking. `out_of_descriptors` means that it was only
  // accepted thanks to the spares.
  using Handler =
      std::function<void(UniqueFd socket, const EntryPoint& entry_point, bool out_of_descriptors)>;

  Acceptor(EventLoop& loop, Handler handler) : loop_(loop), handler_(std::move(handler)) {}

  // Starts accepting on `listening_socket`, which replaces any earlier socket of `entry_point`.
  absl::Status Start(UniqueFd listening_socket, const EntryPoint& entry_point);
  bool Accepts(const EntryPoint& entry_point) const { return sockets_.contains(entry_point.id); }
  void Stop(const EntryPoint& entry_point) { sockets_.erase(entry_point.id); }
  void Stop() { sockets_.clear(); }

 private:
  void Accept(const EntryPoint& entry_point);
  bool ReserveSpareDescriptors(size_t count);
  void LogAcceptError(int error);

  EventLoop& loop_;
  Handler handler_;
  std::map<uint64_t, std::unique_ptr<EventLoop::Watch>> sockets_;
  std::vector<UniqueFd> spares_;
  Instant next_error_log_;
};

}  // namespace mb::server
