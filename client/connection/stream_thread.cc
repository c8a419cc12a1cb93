#include "client/connection/stream_thread.h"

#include <sys/epoll.h>

#include <cerrno>

#include "client/connection/fork.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/threads.h"

namespace mb::connection {
namespace {

constexpr const char* kCannotPoll = "cannot wait for the daemon's answers";

}  // namespace

absl::StatusOr<StreamThread*> StreamThread::Get() {
  static StreamThread* thread = nullptr;  // Under the lock.
  const auto no_fork = HoldOffFork();
  if (thread != nullptr) return thread;
  UniqueFd poller(epoll_create1(EPOLL_CLOEXEC));
  if (!poller) return ErrnoError(errno, kCannotPoll);
  std::unique_ptr<StreamThread> made(new StreamThread(std::move(poller)));
  MB_RETURN_IF_ERROR(StartThread("mb-streams", [self = made.get()] { self->Run(); }));
  return thread = made.release();
}

absl::Status StreamThread::Add(int socket, std::weak_ptr<Reader> reader) {
  const std::lock_guard lock(mutex_);
  readers_[socket] = std::move(reader);
  epoll_event wanted{.events = EPOLLIN | EPOLLONESHOT, .data = {.fd = socket}};
  if (epoll_ctl(poller_.get(), EPOLL_CTL_ADD, socket, &wanted) == 0) return absl::OkStatus();
  return ErrnoError(errno, kCannotPoll);
}

void StreamThread::Remove(int socket) {
  // A forked child shares the poller with its parent, and the lock may be held there for good.
  if (InForkedChild()) return;
  const std::lock_guard lock(mutex_);
  epoll_ctl(poller_.get(), EPOLL_CTL_DEL, socket, nullptr);
  readers_.erase(socket);
}

void StreamThread::Arm(int socket, bool also_when_writable) const {
  epoll_event wanted{.events = EPOLLIN | EPOLLONESHOT, .data = {.fd = socket}};
  if (also_when_writable) wanted.events |= EPOLLOUT;
  epoll_ctl(poller_.get(), EPOLL_CTL_MOD, socket, &wanted);
}

void StreamThread::Run() {
  while (true) {
    epoll_event event{};
    const int count = epoll_wait(poller_.get(), &event, 1, -1);
    if (count < 0 && errno != EINTR) return;  // The program has closed the descriptor.
    if (count <= 0) continue;
    std::unique_lock lock(mutex_);
    const auto found = readers_.find(event.data.fd);
    const std::shared_ptr<Reader> reader = found == readers_.end() ? nullptr : found->second.lock();
    lock.unlock();
    if (reader) reader->OnReady();
  }
}

}  // namespace mb::connection
