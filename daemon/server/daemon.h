#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/device/device.h"
#include "daemon/server/config/config.h"
#include "daemon/server/config/reloader.h"

// Runs the daemon: builds the core and every part of the server around it, and runs the event loop.

namespace mb::server {

// Blocks the signals that Serve() handles. Threads inherit the mask, so call it before any thread
// starts.
void BlockSignals();

// Serves `socket` until SIGTERM, SIGINT or, with --exit-when-idle, idleness. On SIGHUP it calls
// `reload` for a new configuration. An error means that the daemon could not start, or that another
// daemon has taken its socket path.
absl::Status Serve(const Config& config, device::Devices devices, const std::string& socket,
                   bool create_folder, Reloader::Load reload);

}  // namespace mb::server
