#include "daemon/server/supervisor.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "daemon/server/log.h"
#include "daemon/server/systemd.h"

namespace mb::server {
namespace {

struct HandedSocket {
  int fd = -1;
  int type = 0;
  std::string path;  // Empty unless it is a file.
};

// Zero if `fd` is no socket.
int SocketOption(int fd, int option) {
  int value = 0;
  socklen_t size = sizeof value;
  return getsockopt(fd, SOL_SOCKET, option, &value, &size) == 0 ? value : 0;
}

HandedSocket DescribeHanded(int fd) {
  HandedSocket handed{.fd = fd, .type = SocketOption(fd, SO_TYPE)};
  sockaddr_un address{};
  socklen_t size = sizeof address;
  if (getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
      address.sun_family == AF_UNIX) {
    handed.path.assign(address.sun_path, strnlen(address.sun_path, sizeof address.sun_path));
  }
  return handed;
}

// The other inherited descriptors are from the descriptor store.
const std::vector<HandedSocket>& HandedSockets() {
  static const auto* const sockets = [] {
    auto* found = new std::vector<HandedSocket>;
    for (const auto& [name, fd] : systemd::PassedDescriptors()) {
      if (SocketOption(fd, SO_ACCEPTCONN) != 0) found->push_back(DescribeHanded(fd));
    }
    return found;
  }();
  return *sockets;
}

const HandedSocket* HandedAt(const std::string& path) {
  struct stat wanted {};
  if (stat(path.c_str(), &wanted) != 0) return nullptr;
  for (const HandedSocket& handed : HandedSockets()) {
    struct stat file {};
    if (stat(handed.path.c_str(), &file) == 0 && file.st_dev == wanted.st_dev &&
        file.st_ino == wanted.st_ino) {
      return &handed;
    }
  }
  return nullptr;
}

}  // namespace

std::string ActivatedSocket() {
  for (const HandedSocket& handed : HandedSockets()) {
    if (handed.type == SOCK_STREAM) return handed.path;
  }
  return "";
}

absl::Status CheckActivatedSockets(const std::string& socket) {
  const std::string second = DescriptorSocketPath(socket);
  for (const HandedSocket& handed : HandedSockets()) {
    // If the file of systemd's socket has been deleted, the daemon makes its own at that path.
    const auto is_for = [&handed](const std::string& path) {
      return handed.path == path || HandedAt(path) == &handed;
    };
    if (handed.type == SOCK_STREAM && is_for(socket)) continue;
    if (handed.type == SOCK_SEQPACKET && is_for(second)) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "systemd listens on %s, which the daemon would not answer; give the socket unit just "
        "ListenStream=%s and ListenSequentialPacket=%s, or name no socket to the daemon",
        handed.path.empty() ? "an address that is no file" : Quote(handed.path), socket, second));
  }
  return absl::OkStatus();
}

bool IsActivated(const std::string& path) { return HandedAt(path) != nullptr; }

absl::StatusOr<UniqueFd> ActivatedListener(const std::string& path) {
  const HandedSocket* handed = HandedAt(path);
  UniqueFd listener(fcntl(handed == nullptr ? -1 : handed->fd, F_DUPFD_CLOEXEC, 0));
  if (!listener || fcntl(listener.get(), F_SETFL, O_NONBLOCK) != 0) {
    return ErrnoError(errno, "cannot take over " + Quote(path));
  }
  return listener;
}

void Supervisor::OnReady(const std::string& socket) {
  serving_ = "Serving " + Printable(socket);
  Tell("READY=1\nSTATUS=" + serving_);
  if (const std::optional<Duration> limit = systemd::WatchdogTime()) Feed(*limit / 4);
}

void Supervisor::OnReloading() const {
  const auto now =
      std::chrono::duration_cast<std::chrono::microseconds>(SystemClock().Now().time_since_epoch());
  Tell(absl::StrCat("RELOADING=1\nMONOTONIC_USEC=", now.count()));
}

void Supervisor::OnReloaded(const absl::Status& outcome) const {
  const std::string failure =
      "; the last reload failed: " + Printable(std::string(outcome.message()));
  Tell(absl::StrCat("READY=1\nSTATUS=", serving_, outcome.ok() ? "" : failure.substr(0, 2000)));
}

void Supervisor::OnStopping() {
  Tell("STOPPING=1");
  stopping_ = true;
}

void Supervisor::Tell(const std::string& news) const {
  const absl::Status told = stopping_ ? absl::OkStatus() : systemd::Notify(news);
  if (!told.ok()) LogWarning(std::string(told.message()));
}

void Supervisor::Feed(Duration interval) {
  loop_.PostAfter(interval, [this, interval] {
    Tell("WATCHDOG=1");
    Feed(interval);
  });
}

}  // namespace mb::server
