#include "client/heap/lane_table.h"

#include <algorithm>

namespace mb::heap {
namespace {

bool Owns(Lane& lane, uintptr_t address) {
  const std::lock_guard guard(lane.lock);
  return lane.arena.FindLive(address) != nullptr;
}

bool IsSpare(const std::unique_ptr<Lane>& lane) {
  const std::lock_guard guard(lane->lock);
  return !lane->attached() && lane->arena.empty() && lane->deferred.empty();
}

}  // namespace

Lane* LaneTable::Attached(stream::Stream stream) const {
  const auto found = attached_.find(stream);
  return found == attached_.end() ? nullptr : found->second;
}

Lane* LaneTable::LatestWithHandle(stream::Stream stream) const {
  Lane* latest = nullptr;
  for (const std::unique_ptr<Lane>& lane : lanes_) {
    if (lane->stream != stream) continue;
    if (stream == CU_STREAM_PER_THREAD && lane->thread != stream::ThreadNumber()) continue;
    if (latest == nullptr || lane->mark.stream_id > latest->mark.stream_id) latest = lane.get();
  }
  return latest;
}

Lane* LaneTable::OwnerOf(uintptr_t address) const {
  if (Lane* guess = GuessOwner(address); guess != nullptr && Owns(*guess, address)) return guess;
  for (const std::unique_ptr<Lane>& lane : lanes_) {
    if (Owns(*lane, address)) return lane.get();
  }
  return nullptr;
}

Lane& LaneTable::Open(uint64_t id, stream::Stream stream) {
  if (const auto found = by_id_.find(id); found != by_id_.end()) return *found->second;
  const auto spare = std::find_if(lanes_.begin(), lanes_.end(), IsSpare);
  if (spare != lanes_.end()) by_id_.erase((*spare)->mark.stream_id);
  Lane& lane = spare != lanes_.end() ? **spare : *lanes_.emplace_back(std::make_unique<Lane>());
  lane.mark = {.stream_id = id};
  lane.fault = absl::OkStatus();
  lane.robbed = lane.has_guests = false;
  lane.comebacks = 0;
  by_id_[id] = &lane;
  const std::lock_guard guard(lane.lock);
  lane.stream = stream;
  lane.thread = 0;
  lane.chunked = chunked_;
  lane.dirty = lane.emptied = false;
  return lane;
}

void LaneTable::AddSlot(stream::Stream stream, Lane* lane) {
  size_t slot = SlotOf(stream);
  while (slots_[slot].lane.load(std::memory_order_relaxed) != nullptr) slot = (slot + 1) % kSlots;
  slots_[slot].stream.store(stream, std::memory_order_relaxed);
  slots_[slot].lane.store(lane, std::memory_order_release);
}

// A stream that has no slot, for a moment or because there are too many, only takes a slower path.
void LaneTable::NoteAttachment(Lane& lane) {
  if (lane.attached()) {
    attached_[lane.stream] = &lane;
    if (attached_.size() <= kSlots / 2) AddSlot(lane.stream, &lane);
    return;
  }
  attached_.erase(lane.stream);
  for (Slot& slot : slots_) slot.lane.store(nullptr, std::memory_order_relaxed);
  size_t room = kSlots / 2;
  for (auto next = attached_.begin(); next != attached_.end() && room-- > 0; ++next) {
    AddSlot(next->first, next->second);
  }
}

void LaneTable::NoteOwner(Range range, Lane& lane) {
  const uintptr_t first = range.address >> kPageBits;
  const uintptr_t last = std::min((range.address + range.size - 1) >> kPageBits, first + kPages);
  for (uintptr_t page = first; page <= last; ++page) {
    owners_[page % kPages].store(&lane, std::memory_order_release);
  }
}

}  // namespace mb::heap
