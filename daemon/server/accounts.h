#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/core/messages.h"

// Who is behind a connection.
namespace mb::server {

// The pid, the uid and the groups of a Unix socket's peer, as numbers, from when it connected.
absl::StatusOr<core::Peer> ReadCredentials(int socket);
bool IsOperator(const core::Peer& peer, std::optional<gid_t> admin_group);

// These may block for long: names can come from the network, and reading a command line waits for
// the process's address space.
// Threads: any but the loop's.

// By name or number.
std::optional<uid_t> FindUser(const std::string& name);
std::optional<gid_t> FindGroup(const std::string& name);
// Adds the names of its user and its groups, and its command.
void AddNames(core::Peer& peer);

}  // namespace mb::server
