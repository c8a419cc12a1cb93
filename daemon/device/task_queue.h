#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "common/os/spin_window.h"

namespace mb::device {

// How long the daemon's threads spin when memory is about to reach a client, which takes several
// wake-ups.
inline constexpr Duration kHandoverSpin = std::chrono::milliseconds(2);

// A small thread pool for tasks that may block. With one thread, tasks run in the order given.
// Destroying the queue waits for the tasks that have begun, and drops the rest.
// Threads: any.
class TaskQueue {
 public:
  explicit TaskQueue(size_t threads);
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue();

  void Push(std::function<void()> task);
  // Keeps a thread spinning briefly, because a task is about to be pushed. See SpinWindow.
  void ExpectWork();

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  SpinWindow spin_window_{kHandoverSpin};
  std::vector<std::thread> threads_;
};

}  // namespace mb::device
