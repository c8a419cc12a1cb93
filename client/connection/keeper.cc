#include "client/connection/keeper.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

#include "client/connection/fork.h"
#include "client/stream/process.h"
#include "common/poll_timeout.h"
#include "common/text.h"

namespace mb::connection {

absl::StatusOr<Keeper*> Keeper::Get() {
  static Keeper* keeper = nullptr;  // Under the lock.
  const auto no_fork = HoldOffFork();
  if (keeper != nullptr && !keeper->origin_.inherited()) return keeper;
  UniqueFd poller(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd bell(poller ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1);
  // Edge-triggered, so that nobody has to read it.
  epoll_event rung{.events = EPOLLIN | EPOLLET};
  if (!bell || epoll_ctl(poller.get(), EPOLL_CTL_ADD, bell.get(), &rung) != 0) {
    return ErrnoError(errno, "cannot watch the daemon");
  }
  std::unique_ptr<Keeper> made(new Keeper(std::move(poller), std::move(bell)));
  std::thread(&Keeper::Run, made.get()).detach();
  keeper = made.release();
  return keeper;
}

void Keeper::Wake() const { eventfd_write(bell_.get(), 1); }

absl::Status Keeper::Watch(int socket, uint32_t events) const {
  Unwatch(socket);
  epoll_event wanted{.events = events | EPOLLONESHOT};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket, &wanted) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot watch the daemon");
}

void Keeper::Unwatch(int socket) const { epoll_ctl(poller_.get(), EPOLL_CTL_DEL, socket, nullptr); }

void Keeper::Run() {
  pthread_setname_np(pthread_self(), "mb-keeper");
  std::array<epoll_event, 256> events{};
  for (Instant next = kNever;;) {
    if (epoll_wait(poller_.get(), events.data(), events.size(), PollTimeout(next)) < 0 &&
        errno != EINTR) {
      // The program has closed the descriptor, so only looking is left.
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
    next = kNever;
    const stream::ExitGuard guard;
    if (stream::ExitGuard::Exiting()) continue;
    wards_.ForEach([&](Ward& ward) { next = std::min(next, ward.Tend()); });
  }
}

}  // namespace mb::connection
