#include "client/heap/lane.h"

namespace mb::heap {

void Lane::Cool() {
  const std::lock_guard guard(lock);
  warm = false;
}

bool Lane::IsDirty() {
  const std::lock_guard guard(lock);
  return dirty;
}

void Lane::SetDirty(bool value) {
  const std::lock_guard guard(lock);
  dirty = value;
}

void Lane::SetThread(uint64_t number) {
  const std::lock_guard guard(lock);
  thread = number;
}

std::optional<Range> Lane::Cut(uintptr_t address) {
  const std::lock_guard guard(lock);
  Node** link = arena.FindLive(address);
  if (link == nullptr) return std::nullopt;
  Uncount(**link);
  return arena.Cut(link);
}

std::vector<Range> Lane::TakeFreeBlocks() {
  std::vector<Range> ranges;
  const std::lock_guard guard(lock);
  arena.TakeFreeBlocks(ranges);
  return ranges;
}

void Lane::Refresh() {
  const std::lock_guard guard(lock);
  warm = attached() && capture == nullptr && fault.ok() && !recorded;
  checks_captures = std::any_of(members.begin(), members.end(),
                                [](const Account* member) { return !member->skips_capture_check; });
  oldest = attached() ? members.front() : nullptr;
}

}  // namespace mb::heap
