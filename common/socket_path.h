#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace mb {

inline constexpr const char* kSystemSocket = "/run/membroker/broker.sock";
inline constexpr const char* kSocketVariable = "MEMBROKER_SOCKET";

// The user's own socket: under $XDG_RUNTIME_DIR, else in a folder under /tmp.
std::string OwnSocketPath();

// Whether a daemon listens on `socket`, even one that bars this user.
bool DaemonAnswers(const std::string& socket);

// The socket that a client uses: `named` unless it is empty, else $MEMBROKER_SOCKET, else the
// system's socket if a daemon answers there, else the user's own.
std::string ClientSocketPath(const std::string& named, const std::string& system = kSystemSocket,
                             const std::string& own = OwnSocketPath());

// The socket that a daemon serves: `named` unless it is empty, else $MEMBROKER_SOCKET, else the
// system's socket if this user may create it, else the user's own.
std::string DaemonSocketPath(const std::string& named);

// Refuses a socket whose folder another user owns or may write to, and so could serve.
absl::Status CheckOwnFolder(const std::string& socket);

// The file that is locked, by flock, while a daemon for `socket` starts or exits on demand.
absl::StatusOr<UniqueFd> OpenStartLock(const std::string& socket);

// The file that a daemon locks, by fcntl, for as long as it runs. It stays when the daemon has
// gone.
std::string InstanceLockPath(const std::string& socket);

// The second socket, beside `socket`, which passes descriptors.
std::string DescriptorSocketPath(const std::string& socket);

// Refuses a path that a Unix socket address cannot hold.
absl::Status CheckSocketPath(const std::string& path);

}  // namespace mb
