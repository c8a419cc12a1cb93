#include "client/connection/reconnector.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <thread>

#include "client/connection/fork.h"
#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/poll_timeout.h"
#include "common/os/threads.h"

namespace mb::connection {
namespace {

// A user gets only 128 inotify instances, so folders are watched by dnotify, which has no limit.
// Its signal goes only to the reconnector's thread and is blocked there, so the program never sees
// it.
constexpr int kFolderSignal = SIGURG;
constexpr uint64_t kSignalTag = 1;

}  // namespace

absl::StatusOr<Reconnector*> Reconnector::Get() {
  static Reconnector* reconnector = nullptr;  // Under the lock.
  const auto no_fork = HoldOffFork();
  if (reconnector != nullptr && !reconnector->fork_detector_.inherited()) return reconnector;
  UniqueFd poller(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd wake_fd(poller ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1);
  // Edge-triggered, so that nobody has to read it.
  epoll_event woken{.events = EPOLLIN | EPOLLET};
  if (!wake_fd || epoll_ctl(poller.get(), EPOLL_CTL_ADD, wake_fd.get(), &woken) != 0) {
    return ErrnoError(errno, "cannot watch the daemon");
  }
  std::unique_ptr<Reconnector> made(new Reconnector(std::move(poller), std::move(wake_fd)));
  MB_RETURN_IF_ERROR(StartThread("mb-keeper", [self = made.get()] { self->Run(); }));
  reconnector = made.release();
  return reconnector;
}

void Reconnector::Wake() const { eventfd_write(wake_fd_.get(), 1); }

absl::Status Reconnector::Watch(int socket, uint32_t events) const {
  Unwatch(socket);
  epoll_event wanted{.events = events | EPOLLONESHOT};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket, &wanted) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot watch the daemon");
}

void Reconnector::Unwatch(int socket) const {
  epoll_ctl(poller_.get(), EPOLL_CTL_DEL, socket, nullptr);
}

UniqueFd Reconnector::WatchFolderOf(const std::string& path) {
  if (!signals_) OpenSignals();
  if (!signals_) return {};
  const std::string name = path.substr(0, path.rfind('/') + 1);
  UniqueFd folder(open(name.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const f_owner_ex self{F_OWNER_TID, gettid()};
  const bool watched = folder && fcntl(folder.get(), F_SETOWN_EX, &self) == 0 &&
                       fcntl(folder.get(), F_SETSIG, kFolderSignal) == 0 &&
                       fcntl(folder.get(), F_NOTIFY, DN_CREATE) == 0;
  return watched ? std::move(folder) : UniqueFd();
}

void Reconnector::OpenSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, kFolderSignal);
  signals_.Reset(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  epoll_event pending{.events = EPOLLIN, .data = {.u64 = kSignalTag}};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, signals_.get(), &pending) != 0) signals_.Reset();
}

void Reconnector::Run() {
  std::array<epoll_event, 256> events{};
  for (Instant next = kNever;;) {
    const int count = epoll_wait(poller_.get(), events.data(), events.size(), PollTimeout(next));
    // If the program has closed the descriptor, only polling is left.
    if (count < 0 && errno != EINTR) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    for (int at = 0; at < count; ++at) {
      signalfd_siginfo signal{};
      if (events[at].data.u64 != kSignalTag) continue;
      if (read(signals_.get(), &signal, sizeof signal) > 0) ++creations_;
    }
    next = kNever;
    const stream::ExitGuard guard;
    if (stream::ExitGuard::Exiting()) continue;
    connections_.ForEach(
        [&](Reconnectable& connection) { next = std::min(next, connection.AdvanceReconnect()); });
  }
}

}  // namespace mb::connection
