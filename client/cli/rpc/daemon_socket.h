#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

namespace mb::cli {

// Opens a non-blocking connection to the daemon's Unix socket at `path`. An error's message names
// the cause and the remedy. Its code is Unavailable if no daemon listens there.
absl::StatusOr<UniqueFd> ConnectToDaemon(const std::string& path);

}  // namespace mb::cli
