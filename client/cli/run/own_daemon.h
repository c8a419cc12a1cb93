#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "membroker/client.hpp"

// Connects `run` and `env` to a daemon. On a node that has none, they start the user's *own
// daemon*: a membrokerd under that user, which exits when it has been idle for a while, and is
// started again on demand. `named` is always the value of --socket, or empty.
namespace mb::cli {

// The name that a daemon's process has, as `ps -o comm` shows it.
inline constexpr const char* kDaemonName = "membrokerd";

// Attaches to `domain` at `socket`. Returns Unavailable if the daemon cannot be reached, for any
// cause.
absl::StatusOr<membroker::Client> ConnectClient(const std::string& socket,
                                                const std::string& domain);

// Like ConnectClient. If neither `named` nor $MEMBROKER_SOCKET gives a socket and the node has no
// daemon, this uses the user's own daemon. If that is not running, this starts it and says so.
// Processes that do so at the same time start only one.
absl::StatusOr<membroker::Client> ConnectOrStartDaemon(const std::string& named,
                                                       const std::string& domain);

// For the other commands: if the socket is that of an own daemon which has exited, starts that
// daemon again, silently.
absl::Status StartOwnDaemonIfExited(const std::string& named);

// The hidden `membroker start-own-daemon`, which a program under the shim runs when it finds no
// daemon. Prints nothing, and returns once the daemon answers.
absl::Status StartOwnDaemon(const std::string& named);

// The value of $MEMBROKER_STARTER for programs that use `socket`: this program's path if the daemon
// there is started on demand, else empty.
std::string StarterFor(const std::string& socket);

// If some `run` has started the daemon at `socket`, starts a thread that restarts that daemon
// whenever it ends, for as long as this process lives. Otherwise it does nothing.
void KeepOwnDaemonRunning(const std::string& socket);

}  // namespace mb::cli
