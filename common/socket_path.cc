#include "common/socket_path.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace mb {
namespace {

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// After `su`, the variable may name a folder of somebody else's.
bool HasRuntimeFolder() { return access(Environment("XDG_RUNTIME_DIR").c_str(), W_OK) == 0; }

}  // namespace

// A daemon that bars this user still owns the node's GPUs, and the error should say so.
bool DaemonAnswers(const std::string& socket) {
  const absl::Status status = ConnectUnix(socket, SOCK_STREAM | SOCK_NONBLOCK).status();
  return !absl::IsNotFound(status) && !absl::IsUnavailable(status);
}

std::string ClientSocketPath(const std::string& named, const std::string& system,
                             const std::string& own) {
  if (!named.empty()) return named;
  if (std::string path = Environment(kSocketVariable); !path.empty()) return path;
  const bool has_own = HasRuntimeFolder() || (CheckOwnFolder(own).ok() && DaemonAnswers(own));
  return has_own && !DaemonAnswers(system) ? own : system;
}

std::string DaemonSocketPath(const std::string& named) {
  if (!named.empty()) return named;
  if (std::string path = Environment(kSocketVariable); !path.empty()) return path;
  const bool may_serve_all = geteuid() == 0 || access("/run/membroker", W_OK) == 0;
  return HasRuntimeFolder() && !may_serve_all ? OwnSocketPath() : kSystemSocket;
}

std::string OwnSocketPath() {
  if (HasRuntimeFolder()) return Environment("XDG_RUNTIME_DIR") + "/membroker/broker.sock";
  return absl::StrFormat("/tmp/membroker-%d/broker.sock", geteuid());
}

absl::Status CheckOwnFolder(const std::string& socket) {
  const std::string folder = socket.substr(0, socket.rfind('/'));
  struct stat about {};
  if (lstat(folder.c_str(), &about) != 0) return ErrnoError(errno, "cannot use " + Quote(folder));
  if (S_ISDIR(about.st_mode) && about.st_uid == geteuid() &&
      (about.st_mode & (S_IWGRP | S_IWOTH)) == 0) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(absl::StrFormat(
      "%s is not a folder that only this user may write to; remove it, or set $XDG_RUNTIME_DIR",
      Quote(folder)));
}

absl::StatusOr<UniqueFd> OpenStartLock(const std::string& socket) {
  const std::string path = socket + ".start";
  UniqueFd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (!lock) return ErrnoError(errno, "cannot open " + Quote(path));
  return lock;
}

std::string InstanceLockPath(const std::string& socket) { return socket + ".lock"; }

std::string DescriptorSocketPath(const std::string& socket) { return socket + ".fd"; }

absl::Status CheckSocketPath(const std::string& path) {
  constexpr size_t kMost = sizeof(sockaddr_un::sun_path) - 1;
  if (path.size() <= kMost) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the socket path %s is %d bytes long, and the limit is %d; use a shorter one",
                      Quote(path), path.size(), kMost));
}

}  // namespace mb
