#pragma once

#include <sys/epoll.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/base/clock.h"
#include "common/os/unique_fd.h"
#include "daemon/device/task_queue.h"

namespace mb::server {

// The daemon's epoll loop. It runs posted tasks, timers and the handlers of ready descriptors, all
// on one thread, on which the core runs too.
// Threads: Post() from any; everything else from the one that calls Run().
class EventLoop {
 public:
  using Task = std::function<void()>;

  // Keeps a descriptor open and watched. Its handler may destroy it.
  class Watch {
   public:
    Watch(EventLoop& loop, UniqueFd fd, uint64_t id) : loop_(loop), fd_(std::move(fd)), id_(id) {}
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    int fd() const { return fd_.get(); }
    // Replaces the epoll events that the watch waits for.
    void SetEvents(uint32_t events);

   private:
    EventLoop& loop_;
    UniqueFd fd_;
    uint64_t id_;
  };

  static absl::StatusOr<std::unique_ptr<EventLoop>> Create();

  // Tasks run in the order posted.
  void Post(Task task);
  // Runs `task` once, no sooner than `delay` from now.
  void PostAfter(Duration delay, Task task);
  // Calls `handler` for as long as `fd` has any of the epoll `events`, or has hung up.
  absl::StatusOr<std::unique_ptr<Watch>> Add(UniqueFd fd, uint32_t events, Task handler);

  // Runs until Stop(). Before each wait it calls `tick`, which returns when it is next due.
  // After each wait it gives `around_handlers` the function that runs the ready descriptors'
  // handlers, to call once.
  using RunHandlers = absl::FunctionRef<void()>;
  void Run(
      const std::function<Instant()>& tick,
      const std::function<void(RunHandlers)>& around_handlers = [](RunHandlers run) { run(); });
  // Keeps the loop spinning briefly, because a task or a ready descriptor is about to come.
  void ExpectWork() { spin_window_.Open(); }
  void Stop() { stopped_ = true; }

 private:
  EventLoop(UniqueFd epoll, UniqueFd wakeup)
      : epoll_(std::move(epoll)), wakeup_(std::move(wakeup)) {}

  void RunPosted();
  void RunTimers();
  // Returns the part of `events` that it has filled.
  std::span<const epoll_event> Wait(Instant until, std::span<epoll_event> events);
  void Dispatch(std::span<const epoll_event> ready);

  UniqueFd epoll_;
  UniqueFd wakeup_;
  bool stopped_ = false;
  SpinWindow spin_window_{device::kHandoverSpin};
  std::multimap<Instant, Task> timers_;
  // By id rather than descriptor, so that a stale event never reaches a newer watch.
  std::unordered_map<uint64_t, Task> handlers_;
  uint64_t last_watch_ = 0;

  std::mutex mutex_;
  std::vector<Task> posted_;
  bool asleep_ = false;  // Only then does Post() need a system call.
};

}  // namespace mb::server
