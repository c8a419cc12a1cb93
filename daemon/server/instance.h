#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "common/os/unique_fd.h"
#include "daemon/state/file_identity.h"

namespace mb::server {

// The right to serve one socket path: a lock on "PATH.lock", which holds the daemon's pid and which
// the kernel drops when the process dies.
class Instance {
 public:
  // Tells, without changing anything, whether another daemon has the path.
  static absl::Status CheckVacant(const std::string& socket);

  // Its errors advise choosing another `choice`.
  explicit Instance(const char* choice = "--socket") : choice_(choice) {}
  Instance(const Instance&) = delete;
  Instance& operator=(const Instance&) = delete;
  ~Instance() { RemoveSockets(); }

  // Takes the lock, and removes the sockets of a daemon that died. It never removes one that
  // answers, or a file of another kind.
  absl::Status Claim(const std::string& socket);
  // The same for the daemon's main socket. It also fails while a daemon whose lock file has been
  // deleted serves that path.
  absl::Status ClaimMain(const std::string& socket, bool create_folder);

  // Whether the locked file is still the one at "PATH.lock". If not, another daemon can lock that.
  bool HasLock() const { return lock_file_.IsAt(lock_path_); }
  // Takes the lock again, and first makes the main socket's folder again if that has gone.
  // AlreadyExists means that another daemon has taken the path meanwhile.
  absl::Status Relock();

  // A non-blocking listener that every user may connect to; the folder's mode decides who can.
  // If systemd listens there for the daemon, it is that one.
  absl::StatusOr<UniqueFd> Listen(const std::string& path, int type);
  // Whether `path` still leads to the socket that Listen() returned for it.
  bool HasSocket(const std::string& path) const;
  // Listen() for a socket that was deleted or replaced. A file in its place is set aside, but a
  // socket that another program listens on is an error.
  absl::StatusOr<UniqueFd> ListenAgain(const std::string& path, int type);

  // Removes the files that Listen() made, unless they have been replaced since.
  void RemoveSockets();
  // The same, and the lock file too, for a path that is given up for good.
  void RemoveFiles();

 private:
  struct SocketFile {
    state::FileIdentity identity;
    bool activated = false;  // The file is systemd's.
  };

  absl::Status Lock();
  absl::Status RestoreFolder();

  const char* choice_;
  std::string socket_;
  std::string lock_path_;
  UniqueFd lock_;
  state::FileIdentity lock_file_;
  std::map<std::string, SocketFile> sockets_;
  // These two only for the main socket.
  UniqueFd folder_;  // It keeps the folder's mode and owner readable after a deletion.
  UniqueFd mark_;    // See process_marker.h.
};

}  // namespace mb::server
