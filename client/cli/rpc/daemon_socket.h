#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

namespace mb::cli {

// A non-blocking connection to the daemon at `path`. The error names the cause and the remedy, and
// is Unavailable if the cause is that no daemon is there.
absl::StatusOr<UniqueFd> ConnectToDaemon(const std::string& path);

}  // namespace mb::cli
