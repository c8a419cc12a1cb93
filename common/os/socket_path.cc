#include "common/os/socket_path.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/os/gpu_nodes.h"
#include "common/os/unix_socket.h"

namespace mb {
namespace {

// The links that `systemctl enable` makes. They dangle once the package is removed.
constexpr std::array kEnabledUnits = {
    "/etc/systemd/system/sockets.target.wants/membroker.socket",
    "/etc/systemd/system/multi-user.target.wants/membroker.service"};

bool PathExists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string LastingFolder() { return absl::StrFormat("/tmp/membroker-%d", geteuid()); }

// After `su`, the variable may name a folder of somebody else's.
bool HasRuntimeFolder() { return access(Environment("XDG_RUNTIME_DIR").c_str(), W_OK) == 0; }

}  // namespace

// A daemon that bars this user still owns the node's GPUs, and the error should say so.
bool DaemonAnswers(const std::string& socket) {
  const absl::Status status = ConnectUnix(socket, SOCK_STREAM | SOCK_NONBLOCK).status();
  return !absl::IsNotFound(status) && !absl::IsUnavailable(status);
}

bool HasBeenServed(const std::string& socket) {
  return PathExists(socket) || PathExists(InstanceLockPath(socket));
}

bool NodeHasDaemon() {
  return HasBeenServed(kSystemSocket) || DaemonAnswers(kSystemSocket) ||
         std::any_of(kEnabledUnits.begin(), kEnabledUnits.end(), PathExists);
}

bool MeansOwnDaemon(const std::string& named) {
  if (!named.empty()) return false;
  // `run` and `env` set the variable to the socket of the daemon that they have started.
  const std::string variable = Environment(kSocketVariable);
  return variable.empty() ? !NodeHasDaemon() : IsLastingSocketPath(variable);
}

std::string AdviceForAbsentDaemon(const std::string& socket) {
  if (socket == kSystemSocket && NodeHasDaemon()) {
    return "this node has a daemon for all users, which an operator can start (`systemctl start "
           "membroker`) or remove for good (`systemctl disable --now membroker.socket membroker`, "
           "then `rm -r /run/membroker`)";
  }
  // `membroker run` starts no daemon at a socket that the user has chosen.
  if (IsLastingSocketPath(socket) ||
      (Environment(kSocketVariable).empty() && socket == ClientSocketPath(""))) {
    return "`membroker run -- true` starts your own, or for one that stays up, start membrokerd";
  }
  return absl::StrFormat("start membrokerd, or name its socket with --socket or $%s",
                         kSocketVariable);
}

std::string ClientSocketPath(const std::string& named) {
  if (!named.empty()) return named;
  if (std::string path = Environment(kSocketVariable); !path.empty()) return path;
  if (NodeHasDaemon()) return kSystemSocket;

  std::vector<std::string> own;
  if (HasRuntimeFolder()) own.push_back(OwnSocketPath());
  if (CheckOwnFolder(LastingSocketPath()).ok()) own.push_back(LastingSocketPath());
  // A daemon that answers comes first, and then one that may be restarting.
  for (const auto holds : {DaemonAnswers, HasBeenServed}) {
    if (const auto found = std::find_if(own.begin(), own.end(), holds); found != own.end()) {
      return *found;
    }
  }
  return HasRuntimeFolder() ? OwnSocketPath() : kSystemSocket;
}

std::string DaemonSocketPath(const std::string& named) {
  if (!named.empty()) return named;
  if (std::string path = Environment(kSocketVariable); !path.empty()) return path;
  const bool may_serve_all = geteuid() == 0 || access("/run/membroker", W_OK) == 0;
  return HasRuntimeFolder() && !may_serve_all ? OwnSocketPath() : kSystemSocket;
}

std::string OwnSocketPath() {
  if (HasRuntimeFolder()) return Environment("XDG_RUNTIME_DIR") + "/membroker/broker.sock";
  return LastingSocketPath();
}

std::string LastingSocketPath() {
  const std::string gpus = ReachableGpusName();
  return LastingFolder() + (gpus.empty() ? "" : "-" + gpus) + "/broker.sock";
}

bool IsLastingSocketPath(const std::string& socket) {
  return socket == LastingFolder() + "/broker.sock" ||
         (socket.starts_with(LastingFolder() + "-gpus-") && socket.ends_with("/broker.sock"));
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
