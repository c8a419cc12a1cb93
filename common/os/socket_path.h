#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"

// Where the daemon's socket is, and the files beside it. A node has either one daemon for all
// users, at kSystemSocket, or daemons that users run for themselves.
namespace mb {

inline constexpr const char* kSystemSocket = "/run/membroker/broker.sock";
inline constexpr const char* kSocketVariable = "MEMBROKER_SOCKET";

// The socket of a daemon that the user starts by hand or through systemd. It is under
// $XDG_RUNTIME_DIR, or is LastingSocketPath() if there is no such folder.
std::string OwnSocketPath();

// The socket in the user's folder under /tmp, which survives a logout. `membroker run` starts the
// user's own daemon there. A daemon serves only the GPUs that it can reach, so processes that are
// confined to some of the node's GPUs have another folder for each such set.
std::string LastingSocketPath();

// Whether `socket` is this user's LastingSocketPath() for any set of GPUs.
bool IsLastingSocketPath(const std::string& socket);

// Whether a daemon listens on `socket`, even one that bars this user.
bool DaemonAnswers(const std::string& socket);

// Whether a daemon has ever served `socket`, going by the files that it left. A killed daemon
// leaves the socket file, and one that shut down leaves its lock file.
bool HasBeenServed(const std::string& socket);

// Whether this node has a daemon for all of its users, even if that is down at the moment: one has
// served the system's socket since the boot, or its systemd units are enabled. Clients must then
// use no other, or they would escape the node's limits.
bool NodeHasDaemon();

// Whether ClientSocketPath(named) means a daemon of this user's own, because nobody has chosen a
// socket and the node has no daemon.
bool MeansOwnDaemon(const std::string& named);

// What to do when no daemon answers at `socket`, for the end of an error message.
std::string AdviceForAbsentDaemon(const std::string& socket);

// The socket that a client uses: `named` unless it is empty, else $MEMBROKER_SOCKET, else the
// system's socket if the node has a daemon, else that of the user's own daemon.
std::string ClientSocketPath(const std::string& named);

// The socket that a daemon serves: `named` unless it is empty, else $MEMBROKER_SOCKET, else the
// system's socket if this user may create it, else the user's own.
std::string DaemonSocketPath(const std::string& named);

// Fails if another user owns the socket's folder or may write to it, since that user could then
// pose as the daemon.
absl::Status CheckOwnFolder(const std::string& socket);

// Opens the file that is locked, by flock, while an on-demand daemon for `socket` starts or exits.
absl::StatusOr<UniqueFd> OpenStartLock(const std::string& socket);

// The file that a daemon locks, by fcntl, for as long as it runs. It stays when the daemon has
// gone.
std::string InstanceLockPath(const std::string& socket);

// The daemon's second socket, beside `socket`. It passes file descriptors, and carries direct
// calls.
std::string DescriptorSocketPath(const std::string& socket);

// Refuses a path that a Unix socket address cannot hold.
absl::Status CheckSocketPath(const std::string& path);

}  // namespace mb
