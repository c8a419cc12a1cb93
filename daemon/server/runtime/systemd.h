#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/base/clock.h"

// Thin wrappers of the libsystemd functions that the daemon uses. The library is loaded only if the
// environment names a service manager, so the daemon runs on systems without it.
// Threads: only the event loop's.
namespace mb::server::systemd {

// Whether a service manager listens on $NOTIFY_SOCKET.
bool IsListening();

// Sends the service manager lines such as "READY=1", with a copy of `descriptor` unless that is
// negative. Does nothing if none listens.
absl::Status Notify(const std::string& lines, int descriptor = -1);

// How long the service manager lets this process go without sending "WATCHDOG=1", if it has a
// limit.
std::optional<Duration> WatchdogTime();

// The descriptors that the service manager passed to this process, with their names. Each call
// lists the same ones, and the code that knows a name takes ownership of its descriptor.
std::vector<std::pair<std::string, int>> PassedDescriptors();

}  // namespace mb::server::systemd
