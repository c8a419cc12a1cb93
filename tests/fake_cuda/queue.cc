#include "tests/fake_cuda/queue.h"

#include <pthread.h>

#include <system_error>

namespace mb::fake_cuda {
namespace {

thread_local bool on_queue_thread = false;

// A real GPU needs no thread, so these must fit where a test has limited the address space.
void StartSmallThread(std::function<void()> work) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, size_t{512} << 10);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  const auto run = [](void* argument) -> void* {
    const std::unique_ptr<std::function<void()>> own(static_cast<std::function<void()>*>(argument));
    (*own)();
    return nullptr;
  };
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, new auto(std::move(work)));
  pthread_attr_destroy(&attributes);
  if (error != 0) throw std::system_error(error, std::generic_category());
}

}  // namespace

Mark Reached() {
  std::promise<CUresult> done;
  done.set_value(CUDA_SUCCESS);
  return done.get_future();
}

bool IsReady(const Mark& mark) {
  return mark.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

bool Queue::IsQueueThread() { return on_queue_thread; }

void Queue::Push(Work work, std::vector<Mark> after) {
  const std::lock_guard lock(mutex_);
  items_.push_back({.work = std::move(work), .after = std::move(after)});
  tail_ = items_.back().done.get_future();
  if (running_) return;
  running_ = true;
  StartSmallThread([self = shared_from_this()] { self->Drain(); });
}

Mark Queue::Tail() const {
  const std::lock_guard lock(mutex_);
  return tail_;
}

void Queue::Drain() {
  on_queue_thread = true;
  std::unique_lock lock(mutex_);
  while (!items_.empty()) {
    Item item = std::move(items_.front());
    items_.pop_front();
    lock.unlock();
    for (const Mark& mark : item.after) mark.wait();
    if (state_ == CUDA_SUCCESS) state_ = item.work();
    item.work = nullptr;
    item.done.set_value(state_);
    lock.lock();
  }
  running_ = false;
}

}  // namespace mb::fake_cuda
