#include "client/heap/stream_cache.h"

namespace mb::heap {

void StreamCache::DisableWarmPath() {
  const std::lock_guard guard(lock);
  warm = warm_unattached = false;
}

void StreamCache::SetWarmUnattached(bool value) {
  const std::lock_guard guard(lock);
  warm_unattached = value;
}

void StreamCache::Defer(std::shared_ptr<PendingFree> pending) {
  deferred.push_back(std::move(pending));
  SetWarmUnattached(false);
}

StreamFence StreamCache::LastFence() {
  const std::lock_guard guard(lock);
  return last_fence;
}

bool StreamCache::IsDirty() {
  const std::lock_guard guard(lock);
  return dirty;
}

void StreamCache::SetDirty(bool value) {
  const std::lock_guard guard(lock);
  dirty = value;
}

void StreamCache::SetThread(uint64_t number) {
  const std::lock_guard guard(lock);
  thread = number;
}

std::optional<Range> StreamCache::ExtractLiveBlock(uintptr_t address) {
  const std::lock_guard guard(lock);
  BlockNode** link = arena.FindLive(address);
  if (link == nullptr) return std::nullopt;
  CountFree(**link);
  return arena.ExtractLiveBlock(link);
}

std::vector<Range> StreamCache::TakeFreeBlocks() {
  std::vector<Range> ranges;
  const std::lock_guard guard(lock);
  arena.TakeFreeBlocks(ranges);
  return ranges;
}

void StreamCache::UpdateWarmPath() {
  const std::lock_guard guard(lock);
  warm = attached() && capture == nullptr && fault.ok() && !tracing;
  warm_unattached = false;
  checks_captures = std::any_of(members.begin(), members.end(), [](const MemberState* member) {
    return !member->skips_capture_check;
  });
  oldest_member = attached() ? members.front() : nullptr;
}

}  // namespace mb::heap
