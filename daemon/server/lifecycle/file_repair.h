#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/server/lifecycle/file_watch.h"
#include "daemon/server/lifecycle/socket_claim.h"
#include "daemon/server/rpc/descriptor_server.h"
#include "daemon/server/rpc/grpc_connections.h"
#include "daemon/state/state_store.h"

namespace mb::server {

// Recreates sockets and the state file after somebody has deleted them under a running daemon.
// FileWatch runs these repairs. The journal and the rings have Repair() methods of their own.
// Threads: only the event loop's.

// Binds and serves again whichever of an entry point's two sockets was deleted or replaced.
// Connections that came through the old socket stay open.
absl::Status RestoreSockets(SocketClaim& claim, const std::string& socket,
                            const EntryPoint& entry_point, GrpcConnections& connections,
                            DescriptorServer& descriptors);

// Writes the state file at `path` again, in the background, if it is missing and `store` is not
// empty. `store` and `files` must live for as long as the event loop runs.
void RestoreStateFile(state::StateStore& store, const std::string& path, FileWatch& files);

}  // namespace mb::server
