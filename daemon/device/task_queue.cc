#include "daemon/device/task_queue.h"

namespace mb::device {

TaskQueue::TaskQueue(size_t threads) {
  while (threads_.size() < threads) threads_.emplace_back([this] { Run(); });
}

TaskQueue::~TaskQueue() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskQueue::Push(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  changed_.notify_one();
}

void TaskQueue::ExpectWork() {
  spin_window_.Open();
  changed_.notify_one();
}

void TaskQueue::Run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !tasks_.empty() || spin_window_.active(); });
    if (stopping_) return;
    if (tasks_.empty()) {
      lock.unlock();
      spin_window_.Yield();
      continue;
    }
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace mb::device
