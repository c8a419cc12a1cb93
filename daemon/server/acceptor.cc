#include "daemon/server/acceptor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/server/log.h"

namespace mb::server {
namespace {

constexpr size_t kSpares = 4;
constexpr size_t kPerConnection = 4;  // The socket, its relay's pair, and a pidfd.
constexpr Duration kPause = std::chrono::milliseconds(100);
constexpr Duration kBetweenComplaints = std::chrono::seconds(10);

}  // namespace

absl::Status Acceptor::Start(UniqueFd listener, const Door& door) {
  if (!HoldSpares(kSpares)) return ErrnoError(errno, "cannot accept connections");
  MB_ASSIGN_OR_RETURN(auto watch,
                      loop_.Add(std::move(listener), EPOLLIN, [this, door] { Accept(door); }));
  listeners_[door.id] = std::move(watch);
  return absl::OkStatus();
}

void Acceptor::Accept(const Door& door) {
  EventLoop::Watch& listener = *listeners_.at(door.id);
  const bool scarce = !HoldSpares(kSpares + kPerConnection);
  if (scarce) Complain(errno);
  spares_.clear();

  UniqueFd socket(accept4(listener.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (socket) {
    handler_(std::move(socket), door, scarce);
  } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
    // The connection stays in the backlog, so the listener would be ready again at once.
    Complain(errno);
    listener.Await(0);
    loop_.PostAfter(kPause, [this, door] {
      if (Accepts(door)) listeners_.at(door.id)->Await(EPOLLIN);
    });
  }
  HoldSpares(kSpares);
}

bool Acceptor::HoldSpares(size_t count) {
  while (spares_.size() < count) {
    UniqueFd spare(eventfd(0, EFD_CLOEXEC));
    if (!spare) return false;
    spares_.push_back(std::move(spare));
  }
  return true;
}

void Acceptor::Complain(int error) {
  const Instant now = SystemClock().Now();
  if (now < next_complaint_) return;
  next_complaint_ = now + kBetweenComplaints;
  LogError(std::string(ErrnoError(error, "cannot take new clients").message()));
}

}  // namespace mb::server
