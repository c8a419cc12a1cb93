#pragma once

#include <string>

#include "absl/status/status.h"
#include "daemon/device/device.h"
#include "daemon/server/config.h"
#include "daemon/server/reloader.h"

namespace mb::server {

// Holds back the signals that Serve() handles. Threads inherit that, so call it before any starts.
void BlockSignals();

// Serves `socket` until SIGTERM, SIGINT or, if asked, idleness. SIGHUP calls `reload`. An error
// means that the daemon could not start, or that another daemon has taken its socket path.
absl::Status Serve(const Config& config, device::Devices devices, const std::string& socket,
                   bool create_folder, Reloader::Load reload);

}  // namespace mb::server
