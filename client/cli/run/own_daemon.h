#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "membroker/client.hpp"

// Connects `run` and `env` to a daemon. On a node that has none, `run` starts the user's *own
// daemon*: a membrokerd under that user, which exits when it has been idle for a while.
namespace mb::cli {

// Attaches to `domain` at `socket`. Returns Unavailable if the daemon cannot be reached, for any
// cause.
absl::StatusOr<membroker::Client> ConnectClient(const std::string& socket,
                                                const std::string& domain);

// Like ConnectClient, where `named` is the value of --socket, or empty. If neither `named` nor
// $MEMBROKER_SOCKET gives a socket and the node has no daemon, this uses the user's own daemon. If
// that is not running, this starts it and says so. Processes that do so at the same time start only
// one.
absl::StatusOr<membroker::Client> ConnectOrStartDaemon(const std::string& named,
                                                       const std::string& domain);

// If some `run` has started the daemon at `socket`, starts a thread that restarts that daemon
// whenever it ends, for as long as this process lives. Otherwise it does nothing.
void KeepOwnDaemonRunning(const std::string& socket);

}  // namespace mb::cli
