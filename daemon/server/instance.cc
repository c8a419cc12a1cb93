#include "daemon/server/instance.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>

#include "absl/strings/str_format.h"
#include "common/socket_path.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "common/unix_socket.h"
#include "daemon/server/files.h"
#include "daemon/server/supervisor.h"

namespace mb::server {
namespace {

constexpr int kLockFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

// Asks the kernel rather than the file, which the holder may not have written yet.
absl::Status CheckUnlocked(int lock, const std::string& socket, const char* choice) {
  struct flock holder = {.l_type = F_WRLCK};
  if (fcntl(lock, F_GETLK, &holder) != 0 || holder.l_type == F_UNLCK) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat(
      "another membrokerd (%s) already serves %s; stop it, or choose another %s",
      holder.l_pid > 0 ? absl::StrFormat("pid %d", holder.l_pid) : "in another PID namespace",
      Quote(socket), choice));
}

absl::Status PrepareFolder(const std::string& folder, bool create) {
  constexpr mode_t kMode = 0755;
  if (create) {
    const bool made = mkdir(folder.c_str(), kMode) == 0 && chmod(folder.c_str(), kMode) == 0;
    if (!made && errno != EEXIST) {
      const absl::Status cause = ErrnoError(errno, "cannot create the folder " + Quote(folder));
      return {cause.code(), absl::StrFormat("%s; choose another with --socket", cause.message())};
    }
  }
  if (faccessat(AT_FDCWD, (folder + "/.").c_str(), W_OK | X_OK, AT_EACCESS) == 0) {
    return absl::OkStatus();
  }
  if (errno == ENOENT || errno == ENOTDIR) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the socket's folder %s does not exist; create it, or choose another --socket",
        Quote(folder)));
  }
  const absl::Status cause = ErrnoError(errno, "cannot write to the folder " + Quote(folder));
  return {cause.code(),
          absl::StrFormat("%s; run as its owner, or choose another --socket", cause.message())};
}

// OK if there is nothing at `path`, or only a socket that no other program listens on.
absl::Status CheckReplaceable(const std::string& path, int type, const char* choice) {
  struct stat about {};
  if (lstat(path.c_str(), &about) != 0 || IsActivated(path)) return absl::OkStatus();
  if (!S_ISSOCK(about.st_mode)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s exists and is not a socket; move it, or choose another %s", Quote(path), choice));
  }
  const absl::Status answer = ConnectUnix(path, type | SOCK_NONBLOCK).status();
  if (absl::IsUnavailable(answer)) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat(
      "another program is using the socket %s%s; stop it, or choose another %s", Quote(path),
      answer.ok() ? "" : absl::StrFormat(" (%s)", answer.message()), choice));
}

absl::Status CheckSockets(const std::string& socket, const char* choice) {
  MB_RETURN_IF_ERROR(CheckReplaceable(socket, SOCK_STREAM, choice));
  return CheckReplaceable(DescriptorSocketPath(socket), SOCK_SEQPACKET, choice);
}

}  // namespace

absl::Status Instance::CheckVacant(const std::string& socket) {
  const UniqueFd lock(open(InstanceLockPath(socket).c_str(), O_RDONLY | kLockFlags));
  if (lock) MB_RETURN_IF_ERROR(CheckUnlocked(lock.get(), socket, "--socket"));
  return CheckSockets(socket, "--socket");
}

absl::Status Instance::Claim(const std::string& socket, bool create_folder) {
  MB_RETURN_IF_ERROR(PrepareFolder(FolderOf(socket), create_folder));

  // The file is never removed: a daemon could then lock it while another locks its successor.
  const std::string path = InstanceLockPath(socket);
  UniqueFd lock(open(path.c_str(), O_RDWR | O_CREAT | kLockFlags, 0644));
  if (!lock) return ErrnoError(errno, "cannot open " + Quote(path));
  struct flock whole = {.l_type = F_WRLCK};
  if (fcntl(lock.get(), F_SETLK, &whole) != 0) {
    const int error = errno;
    MB_RETURN_IF_ERROR(CheckUnlocked(lock.get(), socket, choice_));
    return ErrnoError(error, "cannot lock " + Quote(path));
  }
  const std::string pid = std::to_string(getpid()) + "\n";
  // In this order, so that it needs no new block of a full disk.
  if (write(lock.get(), pid.data(), pid.size()) < 0 ||
      ftruncate(lock.get(), std::ssize(pid)) != 0) {
    return ErrnoError(errno, "cannot write to " + Quote(path));
  }

  MB_RETURN_IF_ERROR(CheckSockets(socket, choice_));
  for (const std::string& stale : {socket, DescriptorSocketPath(socket)}) {
    if (!IsActivated(stale) && unlink(stale.c_str()) != 0 && errno != ENOENT) {
      return ErrnoError(errno, "cannot remove the stale socket " + Quote(stale));
    }
  }
  lock_ = std::move(lock);
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> Instance::Listen(const std::string& path, int type) {
  if (IsActivated(path)) return ActivatedListener(path);
  MB_ASSIGN_OR_RETURN(UniqueFd listener, ListenUnix(path, type | SOCK_NONBLOCK));
  struct stat about {};
  // A container that has the folder mounted could have put a link in the socket's place.
  if (fchmodat(AT_FDCWD, path.c_str(), 0666, AT_SYMLINK_NOFOLLOW) != 0 ||
      lstat(path.c_str(), &about) != 0) {
    return ErrnoError(errno, "cannot open " + Quote(path) + " to other users");
  }
  sockets_.push_back({path, about.st_ino});
  return listener;
}

void Instance::RemoveSockets() {
  for (const SocketFile& socket : sockets_) {
    struct stat about {};
    if (lstat(socket.path.c_str(), &about) == 0 && about.st_ino == socket.inode) {
      unlink(socket.path.c_str());
    }
  }
  sockets_.clear();
}

}  // namespace mb::server
