#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "daemon/core/broker.h"
#include "daemon/device/task_queue.h"
#include "daemon/server/peers/peer_admission.h"
#include "daemon/server/rpc/acceptor.h"
#include "daemon/server/rpc/call.h"
#include "daemon/server/rpc/connection_relay.h"

namespace mb::server {

// Owns the gRPC connections of the main socket and of the listeners. It accepts each, finds out who
// is behind it, and only then relays it to gRPC. It tells the core which processes have a
// connection.
// Ownership: borrows its constructor's arguments, and must live for as long as the loop runs.
// Threads: only the event loop's.
class GrpcConnections {
 public:
  // Gives a socket to gRPC, which keeps its descriptor open for as long as any call on it lasts.
  using Serve = std::function<void(UniqueFd socket)>;

  GrpcConnections(EventLoop& loop, PeerAdmission& peer_admission, core::Broker& broker,
                  Serve serve);

  absl::Status Start(UniqueFd listening_socket, const EntryPoint& entry_point = {}) {
    return acceptor_.Start(std::move(listening_socket), entry_point);
  }
  // Accepts no more connections.
  void Stop() { acceptor_.Stop(); }
  // Accepts no more connections at `entry_point`, and closes those that came through it.
  void CloseEntryPoint(const EntryPoint& entry_point);
  // Closes the connections of peers that have become operators or ceased to be. They then connect
  // again.
  void CloseIfRightsChanged();

  // Who is behind a descriptor that was given to `serve`; null for any other.
  std::shared_ptr<const Identity> Find(int socket) const;
  bool IsConnected(core::ProcessId process) const { return open_counts_.contains(process); }
  // Whether a connection is open, or has come since the last call.
  bool TakeWasUsed() { return std::exchange(arrived_, false) || !open_counts_.empty(); }

 private:
  // A connection that waits for the look-up of its peer's user and group names.
  struct PendingConnection {
    EntryPoint entry_point;
    PeerAdmission::Result admitted;
    UniqueFd client;
    UniqueFd relay_end;  // The two ends of a socket pair.
    UniqueFd grpc_end;
  };
  struct Lookups {
    size_t running = 0;
    std::deque<std::shared_ptr<PendingConnection>> waiting;
  };
  // A closed connection stays in `connections_` until its descriptor's number is used again, for
  // calls that arrive late.
  struct Connection {
    std::shared_ptr<const Identity> identity;
    EntryPoint entry_point;
    QuotaLease lease;
    std::unique_ptr<ConnectionRelay> relay;  // Null once it has closed.
  };

  void Admit(UniqueFd socket, const EntryPoint& entry_point, bool out_of_descriptors);
  void LookUpNext(const core::QuotaOwner& owner);
  void Open(PendingConnection& pending);
  void Close(Connection& connection);

  EventLoop& loop_;
  PeerAdmission& peer_admission_;
  core::Broker& broker_;
  Serve serve_;
  Acceptor acceptor_;
  std::unordered_map<int, Connection> connections_;
  std::unordered_map<core::ProcessId, size_t> open_counts_;
  bool arrived_ = false;
  std::map<core::QuotaOwner, Lookups> lookups_;
  device::TaskQueue lookup_threads_;
};

}  // namespace mb::server
