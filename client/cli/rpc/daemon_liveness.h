#pragma once

#include <string>

#include "common/base/clock.h"

// Tells from the socket and the lock file whether a daemon is up, was killed or was shut down.
// `hold` and `run` use this, since they go on across a restart of the daemon.
namespace mb::cli {

// Waits up to `span` for a daemon to listen on `socket`, and returns whether one does.
bool AwaitDaemon(const std::string& socket, Duration span);

// Whether the last daemon on `socket` was shut down rather than killed, and no other is starting.
bool HasShutDown(const std::string& socket);

}  // namespace mb::cli
