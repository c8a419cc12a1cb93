#include "daemon/server/lifecycle/socket_claim.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <cerrno>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "common/os/set_aside.h"
#include "common/os/socket_path.h"
#include "common/os/unix_socket.h"
#include "daemon/server/lifecycle/file_watch.h"
#include "daemon/server/lifecycle/process_marker.h"
#include "daemon/server/runtime/socket_activation.h"

namespace mb::server {
namespace {

constexpr int kLockFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;

// Who holds a lock on `file`: F_WRLCK means another daemon, F_RDLCK some program that may only read
// the file, and F_UNLCK nobody. It asks the kernel rather than reads the pid, which the holder may
// not have written yet.
struct flock LockHolder(int file) {
  struct flock holder = {.l_type = F_WRLCK};
  if (fcntl(file, F_GETLK, &holder) != 0) holder.l_type = F_UNLCK;
  return holder;
}

std::string DescribeDaemon(pid_t pid) {
  return pid > 0 ? absl::StrFormat("another membrokerd (pid %d)", pid)
                 : "another membrokerd (in another PID namespace)";
}

absl::Status AlreadyServed(pid_t pid, const std::string& socket, const char* option_name) {
  return absl::AlreadyExistsError(
      absl::StrFormat("%s already serves %s; stop it, or choose another %s", DescribeDaemon(pid),
                      Quote(socket), option_name));
}

// Whether a file belongs to this user, to root, or to the owner of the socket's original folder.
bool IsTrusted(const struct stat& file, uid_t folder_owner) {
  return file.st_uid == geteuid() || file.st_uid == 0 || file.st_uid == folder_owner;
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
absl::Status CheckReplaceable(const std::string& path, int type, const char* option_name) {
  struct stat about {};
  if (lstat(path.c_str(), &about) != 0 || IsActivated(path)) return absl::OkStatus();
  if (!S_ISSOCK(about.st_mode)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s exists and is not a socket; move it, or choose another %s", Quote(path), option_name));
  }
  const absl::Status answer = ConnectUnix(path, type | SOCK_NONBLOCK).status();
  if (absl::IsUnavailable(answer)) return absl::OkStatus();
  return absl::AlreadyExistsError(absl::StrFormat(
      "another program is using the socket %s%s; stop it, or choose another %s", Quote(path),
      answer.ok() ? "" : absl::StrFormat(" (%s)", answer.message()), option_name));
}

absl::Status CheckSockets(const std::string& socket, const char* option_name) {
  MB_RETURN_IF_ERROR(CheckReplaceable(socket, SOCK_STREAM, option_name));
  return CheckReplaceable(DescriptorSocketPath(socket), SOCK_SEQPACKET, option_name);
}

}  // namespace

absl::Status SocketClaim::CheckVacant(const std::string& socket) {
  const UniqueFd lock(open(InstanceLockPath(socket).c_str(), O_RDONLY | kLockFlags));
  if (const struct flock holder = LockHolder(lock.get()); holder.l_type == F_WRLCK) {
    return AlreadyServed(holder.l_pid, socket, "--socket");
  }
  return CheckSockets(socket, "--socket");
}

absl::Status SocketClaim::ClaimMain(const std::string& socket, bool create_folder) {
  const std::string folder = FolderOf(socket);
  MB_RETURN_IF_ERROR(PrepareFolder(folder, create_folder));
  // Before the lock is taken, which would tell that daemon that it has been replaced.
  if (const std::optional<pid_t> pid = FindMarkedProcess(socket)) {
    return AlreadyServed(*pid, socket, option_name_);
  }
  MB_RETURN_IF_ERROR(Claim(socket));
  folder_.Reset(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  if (!folder_) return ErrnoError(errno, "cannot open " + Quote(folder));
  MB_ASSIGN_OR_RETURN(mark_, MarkProcess(socket));
  return absl::OkStatus();
}

absl::Status SocketClaim::Claim(const std::string& socket) {
  socket_ = socket;
  lock_path_ = InstanceLockPath(socket);
  MB_RETURN_IF_ERROR(Lock());
  MB_RETURN_IF_ERROR(CheckSockets(socket, option_name_));
  for (const std::string& stale : {socket, DescriptorSocketPath(socket)}) {
    if (!IsActivated(stale) && unlink(stale.c_str()) != 0 && errno != ENOENT) {
      return ErrnoError(errno, "cannot remove the stale socket " + Quote(stale));
    }
  }
  return absl::OkStatus();
}

// The main socket's lock file stays when the daemon ends: a daemon could otherwise lock it while
// another locks its successor.
absl::Status SocketClaim::Lock() {
  // A new file is closed to others until it is locked.
  UniqueFd lock(open(lock_path_.c_str(), O_RDWR | O_CREAT | kLockFlags, 0600));
  if (!lock) return ErrnoError(errno, "cannot open " + Quote(lock_path_));
  struct flock whole = {.l_type = F_WRLCK};
  if (fcntl(lock.get(), F_SETLK, &whole) != 0) {
    const int error = errno;
    const struct flock holder = LockHolder(lock.get());
    if (holder.l_type == F_WRLCK) return AlreadyServed(holder.l_pid, socket_, option_name_);
    // Any user can take a read lock, and that must not keep the daemon from starting.
    if ((error == EAGAIN || error == EACCES) && unlink(lock_path_.c_str()) == 0) return Lock();
    return ErrnoError(error, "cannot lock " + Quote(lock_path_));
  }
  fchmod(lock.get(), 0644);
  const std::string pid = std::to_string(getpid()) + "\n";
  // In this order, so that it needs no new block of a full disk.
  if (write(lock.get(), pid.data(), pid.size()) < 0 ||
      ftruncate(lock.get(), std::ssize(pid)) != 0) {
    return ErrnoError(errno, "cannot write to " + Quote(lock_path_));
  }
  lock_file_ = state::FileIdentity::Of(lock.get());
  lock_ = std::move(lock);
  return absl::OkStatus();
}

absl::Status SocketClaim::RestoreFolder() {
  const std::string folder = FolderOf(socket_);
  struct stat before {};
  if (fstat(folder_.get(), &before) != 0) return ErrnoError(errno, "cannot use " + Quote(folder));
  const bool made = mkdir(folder.c_str(), 0700) == 0;
  if (!made && errno != EEXIST) {
    return ErrnoError(errno, "cannot create the folder " + Quote(folder));
  }
  UniqueFd now(open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  struct stat about {};
  if (!now || fstat(now.get(), &about) != 0) {
    return ErrnoError(errno, "cannot use " + Quote(folder));
  }
  if (!IsTrusted(about, before.st_uid)) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "the folder %s now belongs to another user (uid %d)", Quote(folder), about.st_uid));
  }
  if (made) {
    // The folder's mode decides who may connect, so no other group may get the old group's rights.
    const bool same_group = chown(folder.c_str(), static_cast<uid_t>(-1), before.st_gid) == 0;
    const mode_t others = before.st_mode & S_IRWXO;
    const mode_t group = same_group ? S_IRWXG : others << 3U;
    chmod(folder.c_str(), (before.st_mode & (S_ISVTX | S_ISGID | group)) | S_IRWXU | others);
    LogRestoredFile(folder);
  }
  folder_ = std::move(now);
  return absl::OkStatus();
}

absl::Status SocketClaim::Relock() {
  if (folder_) MB_RETURN_IF_ERROR(RestoreFolder());
  struct stat folder {};
  stat(FolderOf(socket_).c_str(), &folder);
  if (struct stat about{}; lstat(lock_path_.c_str(), &about) == 0) {
    if (!S_ISREG(about.st_mode) || !IsTrusted(about, folder.st_uid)) {
      MB_RETURN_IF_ERROR(SetAside(lock_path_).status());
    } else {
      // Another user's daemon leaves a file that this one may only read.
      const UniqueFd other(open(lock_path_.c_str(), O_RDONLY | kLockFlags));
      if (const struct flock holder = LockHolder(other.get()); holder.l_type == F_WRLCK) {
        return absl::AlreadyExistsError(
            absl::StrFormat("%s was deleted or replaced, and %s serves that socket now",
                            Quote(lock_path_), DescribeDaemon(holder.l_pid)));
      }
    }
  }
  MB_RETURN_IF_ERROR(Lock());
  LogRestoredFile(lock_path_);
  return absl::OkStatus();
}

absl::StatusOr<UniqueFd> SocketClaim::Listen(const std::string& path, int type) {
  const bool activated = IsActivated(path);
  MB_ASSIGN_OR_RETURN(UniqueFd listening_socket, activated
                                                     ? DuplicateActivatedSocket(path)
                                                     : ListenUnix(path, type | SOCK_NONBLOCK));
  // A container that has the folder mounted could have put a link in the socket's place.
  if (!activated && fchmodat(AT_FDCWD, path.c_str(), 0666, AT_SYMLINK_NOFOLLOW) != 0) {
    return ErrnoError(errno, "cannot open " + Quote(path) + " to other users");
  }
  sockets_[path] = {state::FileIdentity::At(path), activated};
  return listening_socket;
}

bool SocketClaim::HasSocket(const std::string& path) const {
  const auto found = sockets_.find(path);
  return found != sockets_.end() && found->second.identity.IsAt(path);
}

absl::StatusOr<UniqueFd> SocketClaim::ListenAgain(const std::string& path, int type) {
  if (struct stat about{}; lstat(path.c_str(), &about) == 0 && !S_ISSOCK(about.st_mode)) {
    MB_RETURN_IF_ERROR(SetAside(path).status());
  }
  MB_RETURN_IF_ERROR(CheckReplaceable(path, type, option_name_));
  if (!IsActivated(path)) unlink(path.c_str());
  MB_ASSIGN_OR_RETURN(UniqueFd listening_socket, Listen(path, type));
  LogRestoredFile(path);
  return listening_socket;
}

void SocketClaim::RemoveSockets() {
  for (const auto& [path, file] : sockets_) {
    if (!file.activated && file.identity.IsAt(path)) unlink(path.c_str());
  }
  sockets_.clear();
}

void SocketClaim::RemoveFiles() {
  RemoveSockets();
  if (HasLock()) unlink(lock_path_.c_str());
}

}  // namespace mb::server
