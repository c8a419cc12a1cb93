#pragma once

#include <string>

#include "absl/status/statusor.h"

// Reads the daemon's status, as `membroker status` does, for membroker_read_status.
namespace mb::connection {

// Calls Admin.GetStatus on a connection of its own, and returns the serialised GetStatusResponse.
// It does without gRPC, so the process may still fork children that use the library.
// It attaches to no domain, and does not wait for a daemon that is absent or restarting. An empty
// `socket` means the default one. The thread's interrupt check may give the call up.
absl::StatusOr<std::string> ReadDaemonStatus(const std::string& socket);

}  // namespace mb::connection
