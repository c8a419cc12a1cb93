#include "client/heap/stream_cache_table.h"

#include <algorithm>

namespace mb::heap {
namespace {

bool Owns(StreamCache& cache, uintptr_t address) {
  const std::lock_guard guard(cache.lock);
  return cache.arena.FindLive(address) != nullptr;
}

bool IsSpare(const std::unique_ptr<StreamCache>& cache) {
  const std::lock_guard guard(cache->lock);
  return !cache->attached() && cache->arena.empty() && cache->deferred.empty();
}

}  // namespace

StreamCache* StreamCacheTable::Attached(stream::Stream stream) const {
  const auto found = attached_.find(stream);
  return found == attached_.end() ? nullptr : found->second;
}

StreamCache* StreamCacheTable::LatestWithHandle(stream::Stream stream) const {
  StreamCache* latest = nullptr;
  for (const std::unique_ptr<StreamCache>& cache : caches_) {
    if (cache->stream != stream) continue;
    if (stream == CU_STREAM_PER_THREAD && cache->thread != stream::ThreadNumber()) continue;
    if (latest == nullptr || cache->last_fence.stream_id > latest->last_fence.stream_id) {
      latest = cache.get();
    }
  }
  return latest;
}

StreamCache* StreamCacheTable::OwnerOf(uintptr_t address) const {
  if (StreamCache* guess = GuessOwner(address); guess != nullptr && Owns(*guess, address)) {
    return guess;
  }
  for (const std::unique_ptr<StreamCache>& cache : caches_) {
    if (Owns(*cache, address)) return cache.get();
  }
  return nullptr;
}

StreamCache& StreamCacheTable::Open(uint64_t id, stream::Stream stream) {
  const auto known = by_id_.find(id);
  StreamCache& cache = known != by_id_.end() ? *known->second : Make(id, stream);
  latest_by_id_[SlotOf(id)].store(&cache, std::memory_order_release);
  return cache;
}

StreamCache& StreamCacheTable::Make(uint64_t id, stream::Stream stream) {
  const auto spare = std::find_if(caches_.begin(), caches_.end(), IsSpare);
  if (spare != caches_.end()) by_id_.erase((*spare)->last_fence.stream_id);
  StreamCache& cache =
      spare != caches_.end() ? **spare : *caches_.emplace_back(std::make_unique<StreamCache>());
  cache.fault = absl::OkStatus();
  cache.was_stolen_from = cache.has_foreign_blocks = false;
  cache.misses_after_steal = 0;
  by_id_[id] = &cache;
  const std::lock_guard guard(cache.lock);
  cache.last_fence = {.stream_id = id};
  cache.warm_unattached = false;
  cache.stream = stream;
  cache.thread = 0;
  cache.chunked = chunked_;
  cache.dirty = cache.was_emptied = false;
  return cache;
}

void StreamCacheTable::AddSlot(stream::Stream stream, StreamCache* cache) {
  size_t slot = SlotOf(stream);
  while (slots_[slot].cache.load(std::memory_order_relaxed) != nullptr) slot = (slot + 1) % kSlots;
  slots_[slot].stream.store(stream, std::memory_order_relaxed);
  slots_[slot].cache.store(cache, std::memory_order_release);
}

// A stream that has no slot, for a moment or because there are too many, only takes a slower path.
void StreamCacheTable::NoteAttachment(StreamCache& cache) {
  if (cache.attached()) {
    attached_[cache.stream] = &cache;
    if (attached_.size() <= kSlots / 2) AddSlot(cache.stream, &cache);
    return;
  }
  attached_.erase(cache.stream);
  for (Slot& slot : slots_) slot.cache.store(nullptr, std::memory_order_relaxed);
  size_t room = kSlots / 2;
  for (auto next = attached_.begin(); next != attached_.end() && room-- > 0; ++next) {
    AddSlot(next->first, next->second);
  }
}

void StreamCacheTable::NoteOwner(Range range, StreamCache& cache) {
  const uintptr_t first = range.address >> kPageBits;
  const uintptr_t last = std::min((range.address + range.size - 1) >> kPageBits, first + kPages);
  for (uintptr_t page = first; page <= last; ++page) {
    owners_[page % kPages].store(&cache, std::memory_order_release);
  }
}

}  // namespace mb::heap
