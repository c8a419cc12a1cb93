#pragma once

#include <functional>
#include <memory>

#include "daemon/server/rpc/call.h"
#include "daemon/server/runtime/event_loop.h"

namespace mb::server {

// The gRPC server for the Broker, SharedBuffers and Admin services, with reflection and health
// checks. It passes each call to its handler in Routes. It listens on no socket itself, because
// only the code that accepts a connection can learn who the peer is; GrpcConnections does that.
// Ownership: borrows the loop and the routes. After Shutdown(), run the loop until `done`.
// Threads: only the event loop's, where every handler runs too.
class GrpcServer {
 public:
  // Who is behind a descriptor that was given to Serve().
  using FindIdentity = std::function<std::shared_ptr<const Identity>(int socket)>;

  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(EventLoop& loop, const Routes& routes,
                                                           FindIdentity find_identity);
  virtual ~GrpcServer() = default;

  // Takes over a connected, non-blocking socket.
  virtual void Serve(UniqueFd socket) = 0;

  // Ends every open call with Unavailable, gives the answers a moment to leave, closes every
  // connection and then calls `done`.
  virtual void Shutdown(std::function<void()> done) = 0;
};

}  // namespace mb::server
