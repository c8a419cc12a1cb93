#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/core/api/messages.h"

// Finds out which process, user and groups are at the other end of a connection, and looks up users
// and groups in the system's databases.
namespace mb::server {

// The pid, the uid and the groups of a Unix socket's peer, as numbers, from when it connected.
absl::StatusOr<core::Peer> ReadCredentials(int socket);
// Whether `peer` may administer the daemon: root, the daemon's own user and the members of
// `admin_group` may, unless they came through a listener.
bool IsOperator(const core::Peer& peer, std::optional<gid_t> admin_group);

// The functions below may block for long: names can come from the network, and reading a command
// line waits for the process's address space.
// Threads: any but the event loop's.

// `name` may also be a number.
std::optional<uid_t> FindUser(const std::string& name);
std::optional<gid_t> FindGroup(const std::string& name);
// Fills in the names of the peer's user and groups, and its command line.
void AddNames(core::Peer& peer);

}  // namespace mb::server
