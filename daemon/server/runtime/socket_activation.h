#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

namespace mb::server {

// Socket activation: systemd can listen on the daemon's two sockets and pass them to the daemon,
// so that clients can connect while it starts or restarts. These functions find such sockets.

// The path of the main socket, if systemd listens for the daemon; otherwise empty. Call it before
// any inherited descriptor is closed.
std::string ActivatedSocketPath();

// Fails if systemd has passed a socket that a daemon on `socket` would leave unanswered.
absl::Status CheckActivatedSockets(const std::string& socket);

// Whether systemd listens at `path`. The file is then systemd's, and outlasts the daemon.
bool IsActivated(const std::string& path);
// A non-blocking duplicate of systemd's socket at `path`.
absl::StatusOr<UniqueFd> DuplicateActivatedSocket(const std::string& path);

}  // namespace mb::server
