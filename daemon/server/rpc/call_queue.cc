#include "daemon/server/rpc/call_queue.h"

#include <algorithm>
#include <utility>

namespace mb::server {
namespace {

// Then the loop turns to its other work, such as direct calls.
constexpr size_t kProcessesPerTurn = 16;

}  // namespace

void CallQueue::Add(uint64_t process, uint64_t call, std::function<void()> start) {
  ProcessQueue& queue = queues_[process];
  queue.waiting.emplace(++arrivals_, std::move(start));
  queue.calls.emplace(call, Entry{arrivals_});
  Schedule(process);
}

void CallQueue::End(uint64_t process, uint64_t call) {
  ProcessQueue& queue = queues_.at(process);
  const Entry entry = queue.calls.extract(call).mapped();
  queue.waiting.erase(entry.arrival);
  queue.unread -= entry.reply_bytes;
  Schedule(process);
}

void CallQueue::SetReplySize(uint64_t process, uint64_t call, uint64_t bytes) {
  ProcessQueue& queue = queues_.at(process);
  queue.unread += bytes - std::exchange(queue.calls.at(call).reply_bytes, bytes);
  Schedule(process);
}

void CallQueue::Schedule(uint64_t process) {
  ProcessQueue& queue = queues_.at(process);
  if (queue.is_ready) return;
  if (queue.calls.empty()) return void(queues_.erase(process));
  if (queue.waiting.empty() || queue.unread >= kMaxUnreadBytes) return;
  queue.is_ready = true;
  ready_.push_back(process);
  if (!std::exchange(posted_, true)) loop_.Post([this] { Serve(); });
}

void CallQueue::Serve() {
  for (size_t left = std::min(ready_.size(), kProcessesPerTurn); left > 0; --left) {
    const uint64_t process = ready_.front();
    ready_.pop_front();
    ProcessQueue& queue = queues_.at(process);
    if (!queue.waiting.empty() && queue.unread < kMaxUnreadBytes) {
      queue.waiting.extract(queue.waiting.begin()).mapped()();
    }
    queue.is_ready = false;
    Schedule(process);
  }
  posted_ = !ready_.empty();
  if (posted_) loop_.Post([this] { Serve(); });
}

}  // namespace mb::server
