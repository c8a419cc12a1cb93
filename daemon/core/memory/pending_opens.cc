#include "daemon/core/memory/pending_opens.h"

#include <algorithm>

namespace mb::core {

void PendingOpens::Add(PendingOpen wait) {
  const uint64_t place = wait.place = ++arrivals_;
  PendingOpen& kept = waits_[place] = std::move(wait);
  names_.emplace(std::pair(kept.request.name, place), &kept);
  calls_.emplace(kept.call, &kept);
  deadlines_.emplace(kept.deadline, place);
  kept.client->pending_opens.push_back(&kept);
}

void PendingOpens::Redirect(PendingOpen& wait, CallId call) {
  calls_.erase(std::exchange(wait.call, call));
  calls_.emplace(call, &wait);
}

PendingOpen PendingOpens::Take(PendingOpen& wait) {
  names_.erase({wait.request.name, wait.place});
  calls_.erase(wait.call);
  deadlines_.erase({wait.deadline, wait.place});
  std::erase(wait.client->pending_opens, &wait);
  return std::move(waits_.extract(wait.place).mapped());
}

PendingOpen* PendingOpens::Find(CallId call) {
  const auto found = calls_.find(call);
  return found == calls_.end() ? nullptr : found->second;
}

PendingOpen* PendingOpens::Find(const Client& client, RequestId id) {
  const auto found = std::find_if(client.pending_opens.begin(), client.pending_opens.end(),
                                  [id](const PendingOpen* wait) { return wait->request.id == id; });
  return Raw(id) == 0 || found == client.pending_opens.end() ? nullptr : *found;
}

PendingOpen* PendingOpens::FirstDueBy(Instant time) {
  if (deadlines_.empty() || NextTick() > time) return nullptr;
  return &waits_.at(deadlines_.begin()->second);
}

std::vector<PendingOpen*> PendingOpens::For(const std::string& name) const {
  std::vector<PendingOpen*> waits;
  for (auto at = names_.lower_bound({name, 0}); at != names_.end() && at->first.first == name;
       ++at) {
    waits.push_back(at->second);
  }
  return waits;
}

}  // namespace mb::core
