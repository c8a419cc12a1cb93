#include "daemon/server/runtime/socket_activation.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "common/os/socket_path.h"
#include "daemon/server/runtime/systemd.h"

namespace mb::server {
namespace {

struct PassedSocket {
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

PassedSocket DescribePassed(int fd) {
  PassedSocket passed{.fd = fd, .type = SocketOption(fd, SO_TYPE)};
  sockaddr_un address{};
  socklen_t size = sizeof address;
  if (getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
      address.sun_family == AF_UNIX) {
    passed.path.assign(address.sun_path, strnlen(address.sun_path, sizeof address.sun_path));
  }
  return passed;
}

// The other inherited descriptors are from the descriptor store.
const std::vector<PassedSocket>& PassedSockets() {
  static const auto* const sockets = [] {
    auto* found = new std::vector<PassedSocket>;
    for (const auto& [name, fd] : systemd::PassedDescriptors()) {
      if (SocketOption(fd, SO_ACCEPTCONN) != 0) found->push_back(DescribePassed(fd));
    }
    return found;
  }();
  return *sockets;
}

const PassedSocket* PassedSocketAt(const std::string& path) {
  struct stat wanted {};
  if (stat(path.c_str(), &wanted) != 0) return nullptr;
  for (const PassedSocket& passed : PassedSockets()) {
    struct stat file {};
    if (stat(passed.path.c_str(), &file) == 0 && file.st_dev == wanted.st_dev &&
        file.st_ino == wanted.st_ino) {
      return &passed;
    }
  }
  return nullptr;
}

}  // namespace

std::string ActivatedSocketPath() {
  for (const PassedSocket& passed : PassedSockets()) {
    if (passed.type == SOCK_STREAM) return passed.path;
  }
  return "";
}

absl::Status CheckActivatedSockets(const std::string& socket) {
  const std::string second = DescriptorSocketPath(socket);
  for (const PassedSocket& passed : PassedSockets()) {
    // If the file of systemd's socket has been deleted, the daemon makes its own at that path.
    const auto is_for = [&passed](const std::string& path) {
      return passed.path == path || PassedSocketAt(path) == &passed;
    };
    if (passed.type == SOCK_STREAM && is_for(socket)) continue;
    if (passed.type == SOCK_SEQPACKET && is_for(second)) continue;
    return absl::InvalidArgumentError(absl::StrFormat(
        "systemd listens on %s, which the daemon would not answer; give the socket unit just "
        "ListenStream=%s and ListenSequentialPacket=%s, or name no socket to the daemon",
        passed.path.empty() ? "an address that is no file" : Quote(passed.path), socket, second));
  }
  return absl::OkStatus();
}

bool IsActivated(const std::string& path) { return PassedSocketAt(path) != nullptr; }

absl::StatusOr<UniqueFd> DuplicateActivatedSocket(const std::string& path) {
  const PassedSocket* passed = PassedSocketAt(path);
  UniqueFd listening_socket(fcntl(passed == nullptr ? -1 : passed->fd, F_DUPFD_CLOEXEC, 0));
  if (!listening_socket || fcntl(listening_socket.get(), F_SETFL, O_NONBLOCK) != 0) {
    return ErrnoError(errno, "cannot take over " + Quote(path));
  }
  return listening_socket;
}

}  // namespace mb::server
