#include "client/connection/backlog.h"

#include <utility>

#include "client/stream/process_lifetime.h"

namespace mb::connection {

bool Backlog::Add(Send send) {
  const std::lock_guard lock(mutex_);
  sends_.push_back(std::move(send));
  return sends_.size() == 1;
}

bool Backlog::Flush() {
  std::unique_lock lock(mutex_);
  while (!sends_.empty()) {
    const Send send = sends_.front();
    lock.unlock();
    if (stream::ExitGuard::Exiting()) return false;
    absl::Status status = send();
    lock.lock();
    outcome_ = std::move(status);
    if (Undelivered(outcome_)) return false;
    sends_.pop_front();
    ++answered_;
    progress_.notify_all();
  }
  return true;
}

absl::Status Backlog::outcome() const {
  const std::lock_guard lock(mutex_);
  return outcome_;
}

uint64_t Backlog::Mark() const {
  const std::lock_guard lock(mutex_);
  return sends_.empty() ? 0 : answered_ + sends_.size();
}

bool Backlog::Await(uint64_t mark, Instant deadline) {
  std::unique_lock lock(mutex_);
  return progress_.wait_until(lock, deadline, [&] { return answered_ >= mark; });
}

}  // namespace mb::connection
