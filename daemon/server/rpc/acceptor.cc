#include "daemon/server/rpc/acceptor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/base/log.h"

namespace mb::server {
namespace {

constexpr size_t kSpares = 4;
constexpr size_t kPerConnection = 4;  // The socket, its relay's pair, and a pidfd.
constexpr Duration kPause = std::chrono::milliseconds(100);
constexpr Duration kErrorLogInterval = std::chrono::seconds(10);

}  // namespace

absl::Status Acceptor::Start(UniqueFd listening_socket, const EntryPoint& entry_point) {
  if (!ReserveSpareDescriptors(kSpares)) return ErrnoError(errno, "cannot accept connections");
  MB_ASSIGN_OR_RETURN(auto watch, loop_.Add(std::move(listening_socket), EPOLLIN,
                                            [this, entry_point] { Accept(entry_point); }));
  sockets_[entry_point.id] = std::move(watch);
  return absl::OkStatus();
}

void Acceptor::Accept(const EntryPoint& entry_point) {
  EventLoop::Watch& listening_socket = *sockets_.at(entry_point.id);
  const bool out_of_descriptors = !ReserveSpareDescriptors(kSpares + kPerConnection);
  if (out_of_descriptors) LogAcceptError(errno);
  spares_.clear();

  UniqueFd socket(accept4(listening_socket.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket) {
    handler_(std::move(socket), entry_point, out_of_descriptors);
  } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
    // The connection stays in the backlog, so the socket would be ready again at once.
    LogAcceptError(errno);
    listening_socket.SetEvents(0);
    loop_.PostAfter(kPause, [this, entry_point] {
      if (Accepts(entry_point)) sockets_.at(entry_point.id)->SetEvents(EPOLLIN);
    });
  }
  ReserveSpareDescriptors(kSpares);
}

bool Acceptor::ReserveSpareDescriptors(size_t count) {
  while (spares_.size() < count) {
    UniqueFd spare(eventfd(0, EFD_CLOEXEC));
    if (!spare) return false;
    spares_.push_back(std::move(spare));
  }
  return true;
}

void Acceptor::LogAcceptError(int error) {
  const Instant now = SystemClock().Now();
  if (now < next_error_log_) return;
  next_error_log_ = now + kErrorLogInterval;
  LogError(std::string(ErrnoError(error, "cannot take new clients").message()));
}

}  // namespace mb::server
