#include "daemon/server/runtime/event_loop.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "common/base/text.h"
#include "common/os/poll_timeout.h"

namespace mb::server {
namespace {

constexpr uint64_t kWakeupId = 0;

bool Control(int epoll, int operation, int fd, uint32_t events, uint64_t id) {
  epoll_event event{.events = events, .data = {.u64 = id}};
  return epoll_ctl(epoll, operation, fd, &event) == 0;
}

}  // namespace

EventLoop::Watch::~Watch() {
  // Closing would not do: epoll keeps a file for as long as any duplicate of it is open.
  Control(loop_.epoll_.get(), EPOLL_CTL_DEL, fd(), 0, id_);
  loop_.handlers_.erase(id_);
}

void EventLoop::Watch::SetEvents(uint32_t events) {
  Control(loop_.epoll_.get(), EPOLL_CTL_MOD, fd(), events, id_);
}

absl::StatusOr<std::unique_ptr<EventLoop>> EventLoop::Create() {
  UniqueFd epoll(epoll_create1(EPOLL_CLOEXEC));
  UniqueFd wakeup(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!epoll || !wakeup || !Control(epoll.get(), EPOLL_CTL_ADD, wakeup.get(), EPOLLIN, kWakeupId)) {
    return ErrnoError(errno, "cannot create the event loop");
  }
  return std::unique_ptr<EventLoop>(new EventLoop(std::move(epoll), std::move(wakeup)));
}

void EventLoop::Post(Task task) {
  std::unique_lock lock(mutex_);
  posted_.push_back(std::move(task));
  const bool wake = std::exchange(asleep_, false);
  lock.unlock();
  if (wake) eventfd_write(wakeup_.get(), 1);
}

void EventLoop::PostAfter(Duration delay, Task task) {
  timers_.emplace(After(SystemClock().Now(), delay), std::move(task));
}

absl::StatusOr<std::unique_ptr<EventLoop::Watch>> EventLoop::Add(UniqueFd fd, uint32_t events,
                                                                 Task handler) {
  const uint64_t id = ++last_watch_;
  if (!Control(epoll_.get(), EPOLL_CTL_ADD, fd.get(), events, id)) {
    return ErrnoError(errno, "the daemon cannot watch a descriptor");
  }
  handlers_.emplace(id, std::move(handler));
  return std::make_unique<Watch>(*this, std::move(fd), id);
}

void EventLoop::Run(const std::function<Instant()>& tick,
                    const std::function<void(RunHandlers)>& around_handlers) {
  std::array<epoll_event, 64> events{};
  for (stopped_ = false; !stopped_;) {
    const Instant due = tick();
    const std::span<const epoll_event> ready =
        Wait(timers_.empty() ? due : std::min(due, timers_.begin()->first), events);
    around_handlers([&] { Dispatch(ready); });
    RunPosted();
    RunTimers();
  }
}

std::span<const epoll_event> EventLoop::Wait(Instant until, std::span<epoll_event> events) {
  std::unique_lock lock(mutex_);
  const bool spins = posted_.empty() && spin_window_.active();
  asleep_ = posted_.empty() && !spins;
  const int timeout = asleep_ ? PollTimeout(until) : 0;
  lock.unlock();
  if (spins) spin_window_.Yield();
  const int count =
      epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), timeout);
  lock.lock();
  asleep_ = false;
  return events.first(std::max(count, 0));
}

void EventLoop::Dispatch(std::span<const epoll_event> ready) {
  for (const epoll_event& event : ready) {
    const uint64_t id = event.data.u64;
    if (id == kWakeupId) {
      eventfd_t ignored = 0;
      eventfd_read(wakeup_.get(), &ignored);
    } else if (const auto found = handlers_.find(id); found != handlers_.end()) {
      const Task handler = found->second;  // A copy, because it may end its own watch.
      handler();
    }
  }
}

void EventLoop::RunPosted() {
  std::unique_lock lock(mutex_);
  const std::vector<Task> tasks = std::exchange(posted_, {});
  lock.unlock();
  for (const Task& task : tasks) task();
}

void EventLoop::RunTimers() {
  const Instant now = SystemClock().Now();
  while (!timers_.empty() && timers_.begin()->first <= now) {
    timers_.extract(timers_.begin()).mapped()();
  }
}

}  // namespace mb::server
