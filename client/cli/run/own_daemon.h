#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "membroker/client.hpp"

namespace mb::cli {

// A client of `domain` at `socket`. Unavailable if the daemon cannot be reached, for any cause.
absl::StatusOr<membroker::Client> ConnectClient(const std::string& socket,
                                                const std::string& domain);

// The same for the socket that `named` (--socket, or empty) leads to. If none is named, the
// node has no daemon and none of the user's answers, it starts the user's own and says so.
// Processes that do that at once share one.
absl::StatusOr<membroker::Client> ConnectOrStartDaemon(const std::string& named,
                                                       const std::string& domain);

// If `socket` is that of a daemon which a `run` has started, a thread starts another whenever it
// has gone, for as long as this process lasts.
void KeepOwnDaemonRunning(const std::string& socket);

}  // namespace mb::cli
