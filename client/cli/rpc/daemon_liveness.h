#pragma once

#include <string>

#include "common/base/clock.h"

// What the commands that outlast a daemon can tell of it from outside.
namespace mb::cli {

// Whether a daemon listens on `socket`, or does within `span`.
bool AwaitDaemon(const std::string& socket, Duration span);

// Whether the last daemon on `socket` was shut down rather than killed, and no other is starting.
bool HasShutDown(const std::string& socket);

}  // namespace mb::cli
