#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"
#include "daemon/state/file_identity.h"

namespace mb::server {

// A daemon's exclusive claim to one socket path, and the socket files that it makes there. The
// claim is a lock on "PATH.lock", a file that holds the daemon's pid. The kernel drops the lock
// when the process dies.
class SocketClaim {
 public:
  // Tells, without changing anything, whether another daemon has the path.
  static absl::Status CheckVacant(const std::string& socket);

  // Error messages advise the user to choose another `option_name`.
  explicit SocketClaim(const char* option_name = "--socket") : option_name_(option_name) {}
  SocketClaim(const SocketClaim&) = delete;
  SocketClaim& operator=(const SocketClaim&) = delete;
  ~SocketClaim() { RemoveSockets(); }

  // Takes the lock, and removes the sockets of a daemon that died. It never removes a socket that
  // answers, or a file of another kind.
  absl::Status Claim(const std::string& socket);
  // Claim() for the daemon's main socket. It also fails while a daemon whose lock file has been
  // deleted serves that path.
  absl::Status ClaimMain(const std::string& socket, bool create_folder);

  // Whether the locked file is still the one at "PATH.lock". If not, another daemon can lock that.
  bool HasLock() const { return lock_file_.IsAt(lock_path_); }
  // Takes the lock again, and first makes the main socket's folder again if that has gone.
  // AlreadyExists means that another daemon has taken the path meanwhile.
  absl::Status Relock();

  // Returns a non-blocking listening socket that every user may connect to; the folder's mode
  // decides who can. If systemd listens at `path` for the daemon, it returns that socket.
  absl::StatusOr<UniqueFd> Listen(const std::string& path, int type);
  // Whether `path` still leads to the socket that Listen() returned for it.
  bool HasSocket(const std::string& path) const;
  // Listen() for a socket that was deleted or replaced. A file in its place is set aside, but a
  // socket that another program listens on is an error.
  absl::StatusOr<UniqueFd> ListenAgain(const std::string& path, int type);

  // Removes the files that Listen() made, unless they have been replaced since.
  void RemoveSockets();
  // RemoveSockets(), and the lock file too, for a path that is given up for good.
  void RemoveFiles();

 private:
  struct SocketFile {
    state::FileIdentity identity;
    bool activated = false;  // The file is systemd's.
  };

  absl::Status Lock();
  absl::Status RestoreFolder();

  const char* option_name_;
  std::string socket_;
  std::string lock_path_;
  UniqueFd lock_;
  state::FileIdentity lock_file_;
  std::map<std::string, SocketFile> sockets_;
  // These two are set only for the main socket.
  UniqueFd folder_;  // It keeps the folder's mode and owner readable after a deletion.
  UniqueFd mark_;    // See process_marker.h.
};

}  // namespace mb::server
