#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "daemon/core/broker.h"
#include "daemon/device/task_queue.h"
#include "daemon/server/acceptor.h"
#include "daemon/server/call.h"
#include "daemon/server/doorman.h"
#include "daemon/server/relay.h"

namespace mb::server {

// The gRPC connections of the main socket and of the listeners: it finds out who is behind each
// before gRPC gets it, and tells the core which processes have one.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: the loop's.
class Connections {
 public:
  // Takes over a socket, and keeps its descriptor open for as long as any call on it lasts.
  using Serve = std::function<void(UniqueFd socket)>;

  Connections(EventLoop& loop, Doorman& doorman, core::Broker& broker, Serve serve);

  absl::Status Start(UniqueFd listener, const Door& door = {}) {
    return acceptor_.Start(std::move(listener), door);
  }
  // Accepts no more connections.
  void Stop() { acceptor_.Stop(); }
  // The same for one door, whose connections it also closes.
  void Shut(const Door& door);
  // Closes those whose peer's rights have changed, which then connects again.
  void CloseOutdated();

  // Who is behind a descriptor that was given to `serve`; null for any other.
  std::shared_ptr<const Identity> Find(int socket) const;
  bool IsConnected(core::ProcessId process) const { return open_counts_.contains(process); }
  // Whether a connection is open, or has come since the last call.
  bool TakeUsed() { return std::exchange(arrived_, false) || !open_counts_.empty(); }

 private:
  // A connection whose peer has no names yet.
  struct Arrival {
    Door door;
    Doorman::Visitor visitor;
    UniqueFd client;
    UniqueFd near;  // The relay's end of a pair of sockets, and gRPC's.
    UniqueFd far;
  };
  struct Lookups {
    size_t running = 0;
    std::deque<std::shared_ptr<Arrival>> waiting;
  };
  // It stays listed until its descriptor's number is used again, for calls that arrive late.
  struct Connection {
    std::shared_ptr<const Identity> identity;
    Door door;
    Lease place;
    std::unique_ptr<Relay> relay;  // Null once it has closed.
  };

  void Admit(UniqueFd socket, const Door& door, bool scarce);
  void LookUpNext(const core::Tenant& tenant);
  void Open(Arrival& arrival);
  void Close(Connection& connection);

  EventLoop& loop_;
  Doorman& doorman_;
  core::Broker& broker_;
  Serve serve_;
  Acceptor acceptor_;
  std::unordered_map<int, Connection> connections_;
  std::unordered_map<core::ProcessId, size_t> open_counts_;
  bool arrived_ = false;
  std::map<core::Tenant, Lookups> lookups_;
  device::TaskQueue lookup_threads_;
};

}  // namespace mb::server
