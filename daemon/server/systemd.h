#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/base/clock.h"

// The calls of libsystemd. It is loaded only if the environment names a service manager, so the
// daemon runs on systems without it.
// Threads: the loop's.
namespace mb::server::systemd {

// Whether a service manager listens on $NOTIFY_SOCKET.
bool Listens();

// Sends it lines such as "READY=1", with a copy of `descriptor` unless that is negative. Does
// nothing if none listens.
absl::Status Notify(const std::string& lines, int descriptor = -1);

// How long it lets this process go without sending "WATCHDOG=1", if it has a limit.
std::optional<Duration> WatchdogTime();

// The descriptors that it passed to this process, with their names. Each call lists the same ones,
// and whoever knows a name takes over its descriptor.
std::vector<std::pair<std::string, int>> PassedDescriptors();

}  // namespace mb::server::systemd
