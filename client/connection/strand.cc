#include "client/connection/strand.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "client/stream/process_lifetime.h"
#include "common/os/threads.h"

namespace mb::connection {

// Guarded by the pool's mutex.
struct Strand::Queue {
  std::deque<std::function<void()>> tasks;
  bool scheduled = false;  // It is ready or running.
};

class Strand::ThreadPool {
 public:
  // Never destroyed, and its threads never end, so an exiting process has nothing to join.
  static ThreadPool& Get() {
    static auto* const pool = new ThreadPool;
    return *pool;
  }

  void Post(const std::shared_ptr<Queue>& queue, std::function<void()> task) {
    {
      const std::lock_guard lock(mutex_);
      queue->tasks.push_back(std::move(task));
      if (std::exchange(queue->scheduled, true)) return;
      ready_.push_back(queue);
      if (ready_.size() > idle_) AddThread();
    }
    work_.notify_one();
  }

 private:
  ThreadPool() {
    const std::lock_guard lock(mutex_);
    AddThread();
  }

  // After a failure, the task waits for a thread that exists, or that a later Post can start.
  void AddThread() {
    if (StartThread("mb-worker", [this] { Work(); }).ok()) ++idle_;
  }

  [[noreturn]] void Work() {
    std::unique_lock lock(mutex_);
    for (;;) {
      work_.wait(lock, [&] { return !ready_.empty(); });
      const std::shared_ptr<Queue> queue = std::move(ready_.front());
      ready_.pop_front();
      --idle_;
      while (!queue->tasks.empty()) {
        std::function<void()> task = std::move(queue->tasks.front());
        queue->tasks.pop_front();
        lock.unlock();
        Run(std::move(task));
        lock.lock();
      }
      queue->scheduled = false;
      ++idle_;
    }
  }

  static void Run(std::function<void()> task) {
    const stream::ExitGuard guard;
    if (!stream::ExitGuard::Exiting()) std::exchange(task, nullptr)();
  }

  std::mutex mutex_;
  std::condition_variable work_;
  std::deque<std::shared_ptr<Queue>> ready_;
  size_t idle_ = 0;
};

Strand::Strand() : queue_(std::make_shared<Queue>()) {}

void Strand::Post(std::function<void()> task) const {
  ThreadPool::Get().Post(queue_, std::move(task));
}

void Strand::Prepare() { ThreadPool::Get(); }

}  // namespace mb::connection
