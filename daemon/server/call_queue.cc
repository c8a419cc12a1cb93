#include "daemon/server/call_queue.h"

#include <algorithm>
#include <utility>

namespace mb::server {
namespace {

// Then the loop turns to its other work, such as direct calls.
constexpr size_t kProcessesPerTurn = 16;

}  // namespace

void CallQueue::Add(uint64_t process, uint64_t call, std::function<void()> start) {
  Lane& lane = lanes_[process];
  lane.waiting.emplace(++arrivals_, std::move(start));
  lane.calls.emplace(call, Entry{arrivals_});
  Review(process);
}

void CallQueue::End(uint64_t process, uint64_t call) {
  Lane& lane = lanes_.at(process);
  const Entry entry = lane.calls.extract(call).mapped();
  lane.waiting.erase(entry.arrival);
  lane.unread -= entry.weight;
  Review(process);
}

void CallQueue::Weigh(uint64_t process, uint64_t call, uint64_t bytes) {
  Lane& lane = lanes_.at(process);
  lane.unread += bytes - std::exchange(lane.calls.at(call).weight, bytes);
  Review(process);
}

void CallQueue::Review(uint64_t process) {
  Lane& lane = lanes_.at(process);
  if (lane.listed) return;
  if (lane.calls.empty()) return void(lanes_.erase(process));
  if (lane.waiting.empty() || lane.unread >= kMostUnread) return;
  lane.listed = true;
  turns_.push_back(process);
  if (!std::exchange(posted_, true)) loop_.Post([this] { Serve(); });
}

void CallQueue::Serve() {
  for (size_t left = std::min(turns_.size(), kProcessesPerTurn); left > 0; --left) {
    const uint64_t process = turns_.front();
    turns_.pop_front();
    Lane& lane = lanes_.at(process);
    if (!lane.waiting.empty() && lane.unread < kMostUnread) {
      lane.waiting.extract(lane.waiting.begin()).mapped()();
    }
    lane.listed = false;
    Review(process);
  }
  posted_ = !turns_.empty();
  if (posted_) loop_.Post([this] { Serve(); });
}

}  // namespace mb::server
