#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

// Finds the daemon that serves a socket path even when all of its files have been deleted.
//
// A daemon marks its process by holding a memfd that is named after the path, and a daemon that
// starts looks for that name in /proc. Unlike an abstract socket or a lock in a public folder, this
// is nothing that another user could take first, and it works across network namespaces.
namespace mb::server {

// Marks this process for as long as the returned descriptor is open. The socket's folder must
// exist.
absl::StatusOr<UniqueFd> MarkProcess(const std::string& socket);

// Finds another membrokerd that has the mark of `socket` and sees the same folder at that path,
// which one in another mount namespace may not. Only processes of this user, of root and of the
// folder's owner count, and only if /proc lets this process look at them.
std::optional<pid_t> FindMarkedProcess(const std::string& socket);

}  // namespace mb::server
