#pragma once

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

namespace mb::connection {

// A list of weak pointers, in the order in which they were added, for observers that may be
// destroyed at any time. Thread-safe.
template <typename Member>
class WeakList {
 public:
  void Add(std::weak_ptr<Member> member) {
    const std::lock_guard lock(mutex_);
    if (members_.size() >= sweep_at_) {
      std::erase_if(members_, [](const std::weak_ptr<Member>& one) { return one.expired(); });
      sweep_at_ = 2 * members_.size() + 1;
    }
    members_.push_back(std::move(member));
  }

  // Calls `visit` for each member that is still alive, with no lock held. If a member's last owner
  // lets go meanwhile, the member is destroyed in this call.
  template <typename Visit>
  void ForEach(const Visit& visit) {
    std::unique_lock lock(mutex_);
    const std::vector<std::weak_ptr<Member>> members = members_;
    lock.unlock();
    for (const std::weak_ptr<Member>& member : members) {
      if (const std::shared_ptr<Member> alive = member.lock()) visit(*alive);
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Member>> members_;
  size_t sweep_at_ = 0;
};

}  // namespace mb::connection
