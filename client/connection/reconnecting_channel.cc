#include "client/connection/reconnecting_channel.h"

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
// A daemon makes its socket a moment before it listens, so the first kEagerTries come quickly.
// After those, a client that watches the folder dials kWatchedSlowdown times less often, since the
// tries of a whole node's clients would take the processors from the starting daemon.
constexpr int kEagerTries = 2;
constexpr int kWatchedSlowdown = 20;

// Only for the reconnector's thread.
Duration RandomBetween(Duration least, Duration most) {
  static std::minstd_rand random(SystemClock().Now().time_since_epoch().count() + getpid());
  return Duration(
      std::uniform_int_distribution<Duration::rep>(least.count(), most.count())(random));
}

// What has happened on `socket`, of the poll `events`.
int PendingEvents(const UniqueFd& socket, short events) {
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

absl::Status ReconnectingChannel::Open() {
  const std::lock_guard lock(mutex_);
  absl::StatusOr<UniqueFd> socket = Dial(path_, SOCK_STREAM);
  absl::Status status = socket.status();
  if (status.ok()) {
    watched_ = *std::move(socket);
    status = MakeChannel();
  }
  if (!status.ok()) DropChannel(status);
  return status;
}

// The channel gets a copy of the socket, since calls and streams may keep it after it is dropped.
absl::Status ReconnectingChannel::MakeChannel() {
  MB_RETURN_IF_ERROR(reconnector_.Watch(watched_.get(), EPOLLRDHUP));
  std::unique_lock no_fork = HoldOffFork();
  UniqueFd copy(fcntl(watched_.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  if (!copy) return ErrnoError(errno, "cannot connect to " + Quote(path_));
  CloseInChild(copy.get(), no_fork);
  no_fork.unlock();
  MB_ASSIGN_OR_RETURN(channel_, Channel::Create(std::move(copy)));
  reconnected_.notify_all();
  return absl::OkStatus();
}

void ReconnectingChannel::DropChannel(absl::Status cause) {
  channel_.reset();
  reconnector_.Unwatch(watched_.get());
  watched_.Reset();
  cause_ = std::move(cause);
}

absl::StatusOr<std::shared_ptr<Channel>> ReconnectingChannel::Await(const RetryPolicy& policy) {
  std::unique_lock lock(mutex_);
  while (!channel_) {
    lock.unlock();
    absl::Status verdict = policy.CheckKeepWaiting(absl::UnavailableError(""));
    lock.lock();
    if (absl::IsUnavailable(verdict)) {
      return absl::UnavailableError(absl::StrFormat(
          "the daemon at %s has gone and has not returned in time (%s); start membrokerd",
          Quote(path_), cause_.message()));
    }
    if (!verdict.ok()) return verdict;
    reconnected_.wait_until(lock, policy.NextCheck(), [&] { return channel_ != nullptr; });
  }
  return channel_;
}

bool ReconnectingChannel::Check() {
  const std::lock_guard lock(mutex_);
  if (channel_ && PendingEvents(watched_, POLLRDHUP) != 0) {
    DropChannel(absl::UnavailableError("it closed the connection"));
    reconnector_.Wake();
  }
  return channel_ != nullptr;
}

ReconnectingChannel::Progress ReconnectingChannel::AdvanceReconnect() {
  const std::lock_guard lock(mutex_);
  if (watched_) {
    // A service manager that holds the socket lets us connect to no daemon. A daemon speaks first.
    const int events = PendingEvents(watched_, channel_ ? POLLRDHUP : POLLRDHUP | POLLIN);
    if (events == 0) return {};
    absl::Status status =
        events == POLLIN ? MakeChannel() : absl::UnavailableError("it closed the connection");
    if (status.ok()) return {.reconnected = true};
    DropChannel(std::move(status));
  }
  const Instant now = SystemClock().Now();
  if (std::exchange(creations_, reconnector_.creations()) != reconnector_.creations() && folder_) {
    failed_dials_ = 0;
    next_dial_ = std::min(next_dial_, now + RandomBetween(Duration(), kLongestFirstPause));
  }
  return {now < next_dial_ ? next_dial_ : Redial(now)};
}

Instant ReconnectingChannel::Redial(Instant now) {
  // First, so that no socket can appear unnoticed.
  folder_ = reconnector_.WatchFolderOf(path_);
  absl::StatusOr<UniqueFd> socket = Dial(path_, SOCK_STREAM);
  cause_ = socket.ok() ? reconnector_.Watch(socket->get(), EPOLLIN) : socket.status();
  failed_dials_ = absl::IsUnavailable(cause_) ? std::min(failed_dials_ + 1, kEagerTries) : 0;
  const int slowdown = folder_ && failed_dials_ == kEagerTries ? kWatchedSlowdown : 1;
  next_dial_ = now + RandomBetween(kShortestRedial, kLongestRedial) * slowdown;
  if (!cause_.ok()) return next_dial_;
  folder_.Reset();
  watched_ = *std::move(socket);
  cause_ = absl::UnavailableError("nobody has answered on its socket");
  return kNever;
}

}  // namespace mb::connection
