#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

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
  absl::Status Claim(const std::string& socket, bool create_folder);

  // A non-blocking listener that every user may connect to; the folder's mode decides who can.
  // If systemd listens there for the daemon, it is that one.
  absl::StatusOr<UniqueFd> Listen(const std::string& path, int type);

  // Removes the files that Listen() made, unless they have been replaced since.
  void RemoveSockets();

 private:
  struct SocketFile {
    std::string path;
    ino_t inode;
  };

  const char* choice_;
  UniqueFd lock_;
  std::vector<SocketFile> sockets_;
};

}  // namespace mb::server
