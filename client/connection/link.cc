#include "client/connection/link.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/connection/fork.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/unix_socket.h"

namespace mb::connection {
namespace {

// Pauses are random, so that the clients of a node do not all come at once.
constexpr std::chrono::milliseconds kLongestFirstPause{20};
constexpr std::chrono::milliseconds kShortestRedial{40};
constexpr std::chrono::milliseconds kLongestRedial{60};
// A daemon makes its socket a moment before it listens. After that many tries, a watched folder is
// left to tell of the next socket, since a node's tries would take the processors from its daemon.
constexpr int kEagerTries = 2;
constexpr int kWatchedSlowdown = 20;

// Only for the keeper's thread.
Duration Between(Duration least, Duration most) {
  static std::minstd_rand random(SystemClock().Now().time_since_epoch().count() + getpid());
  return Duration(
      std::uniform_int_distribution<Duration::rep>(least.count(), most.count())(random));
}

// What has happened on `socket`, of the poll `events`.
int Happened(const UniqueFd& socket, short events) {
  pollfd one{.fd = socket.get(), .events = events};
  return TEMP_FAILURE_RETRY(poll(&one, 1, 0)) > 0 ? one.revents : 0;
}

}  // namespace

absl::StatusOr<UniqueFd> Dial(const std::string& path, int type) {
  const auto no_fork = HoldOffFork();
  absl::StatusOr<UniqueFd> socket = ConnectUnix(path, type | SOCK_NONBLOCK);
  if (socket.ok()) CloseInChild(socket->get(), no_fork);
  if (absl::IsNotFound(socket.status())) return absl::UnavailableError(socket.status().message());
  return socket;
}

absl::Status Link::Open() {
  const std::lock_guard lock(mutex_);
  absl::StatusOr<UniqueFd> socket = Dial(path_, SOCK_STREAM);
  absl::Status status = socket.status();
  if (status.ok()) {
    watched_ = *std::move(socket);
    status = MakeChannel();
  }
  if (!status.ok()) Lose(status);
  return status;
}

// gRPC tells nobody when its socket closes, so it gets a copy.
absl::Status Link::MakeChannel() {
  MB_RETURN_IF_ERROR(keeper_.Watch(watched_.get(), EPOLLRDHUP));
  std::unique_lock no_fork = HoldOffFork();
  UniqueFd copy(fcntl(watched_.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  if (!copy) return ErrnoError(errno, "cannot connect to " + Quote(path_));
  CloseInChild(copy.get(), no_fork);
  no_fork.unlock();
  channel_ = std::make_shared<Channel>(std::move(copy));
  returned_.notify_all();
  return absl::OkStatus();
}

void Link::Lose(absl::Status cause) {
  channel_.reset();
  keeper_.Unwatch(watched_.get());
  watched_.Reset();
  cause_ = std::move(cause);
}

absl::StatusOr<std::shared_ptr<Channel>> Link::Await(const Patience& patience) {
  std::unique_lock lock(mutex_);
  while (!channel_) {
    lock.unlock();
    absl::Status verdict = patience.Persist(absl::UnavailableError(""));
    lock.lock();
    if (absl::IsUnavailable(verdict)) {
      return absl::UnavailableError(absl::StrFormat(
          "the daemon at %s has gone and has not returned in time (%s); start membrokerd",
          Quote(path_), cause_.message()));
    }
    if (!verdict.ok()) return verdict;
    returned_.wait_until(lock, patience.NextLook(), [&] { return channel_ != nullptr; });
  }
  return channel_;
}

bool Link::Check() {
  const std::lock_guard lock(mutex_);
  if (channel_ && Happened(watched_, POLLRDHUP) != 0) {
    Lose(absl::UnavailableError("it closed the connection"));
    keeper_.Wake();
  }
  return channel_ != nullptr;
}

Link::Round Link::Tend() {
  const std::lock_guard lock(mutex_);
  if (watched_) {
    // A service manager that holds the socket lets us connect to no daemon. A daemon speaks first.
    const int events = Happened(watched_, channel_ ? POLLRDHUP : POLLRDHUP | POLLIN);
    if (events == 0) return {};
    absl::Status status =
        events == POLLIN ? MakeChannel() : absl::UnavailableError("it closed the connection");
    if (status.ok()) return {.returned = true};
    Lose(std::move(status));
  }
  const Instant now = SystemClock().Now();
  if (std::exchange(creations_, keeper_.creations()) != keeper_.creations() && folder_) {
    refusals_ = 0;
    next_dial_ = std::min(next_dial_, now + Between(Duration(), kLongestFirstPause));
  }
  return {now < next_dial_ ? next_dial_ : Redial(now)};
}

Instant Link::Redial(Instant now) {
  // First, so that no socket can appear unnoticed.
  folder_ = keeper_.WatchFolderOf(path_);
  absl::StatusOr<UniqueFd> socket = Dial(path_, SOCK_STREAM);
  cause_ = socket.ok() ? keeper_.Watch(socket->get(), EPOLLIN) : socket.status();
  refusals_ = absl::IsUnavailable(cause_) ? std::min(refusals_ + 1, kEagerTries) : 0;
  const int slowdown = folder_ && refusals_ == kEagerTries ? kWatchedSlowdown : 1;
  next_dial_ = now + Between(kShortestRedial, kLongestRedial) * slowdown;
  if (!cause_.ok()) return next_dial_;
  folder_.Reset();
  watched_ = *std::move(socket);
  cause_ = absl::UnavailableError("nobody has answered on its socket");
  return kNever;
}

}  // namespace mb::connection
