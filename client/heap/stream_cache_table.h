#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "client/heap/stream_cache.h"

namespace mb::heap {

// Owns a heap's StreamCaches, one for each CUDA stream, and finds them by stream or by a block's
// address.
// Ownership: a cache lasts as long as the table, but an empty one may be reused for another stream.
// Threads: The Guess methods need no lock and write nothing. The rest needs the heap's lock.
class StreamCacheTable {
 public:
  explicit StreamCacheTable(bool chunked) : chunked_(chunked) {}

  // Lock-free lookups for the heap's warm (fast) path. The result may be null or stale, so the
  // caller must check it under that cache's lock.
  StreamCache* GuessAttached(stream::Stream stream) const {
    for (size_t slot = SlotOf(stream);; slot = (slot + 1) % kSlots) {
      StreamCache* cache = slots_[slot].cache.load(std::memory_order_acquire);
      if (cache == nullptr || slots_[slot].stream.load(std::memory_order_relaxed) == stream) {
        return cache;
      }
    }
  }
  StreamCache* GuessWithId(uint64_t id) const {
    return latest_by_id_[SlotOf(id)].load(std::memory_order_acquire);
  }
  StreamCache* GuessOwner(uintptr_t address) const {
    return owners_[PageOf(address)].load(std::memory_order_acquire);
  }

  // The cache of `stream` if that stream has a member, or null.
  StreamCache* Attached(stream::Stream stream) const;
  // The cache of the newest stream that has had this handle in the calling thread, or null. That
  // stream may have been destroyed since, and the handle given to another.
  StreamCache* LatestWithHandle(stream::Stream stream) const;
  // The cache in which a block is live at `address`, or null.
  StreamCache* OwnerOf(uintptr_t address) const;

  // Finds or makes the cache of the stream with `id`, whose handle is `stream`.
  StreamCache& Open(uint64_t id, stream::Stream stream);

  // Call after a cache has gained its first member or lost its last.
  void NoteAttachment(StreamCache& cache);
  // Has GuessOwner answer `cache` for the addresses in `range`.
  void NoteOwner(Range range, StreamCache& cache);

  const std::vector<std::unique_ptr<StreamCache>>& all() const { return caches_; }

 private:
  static constexpr unsigned kSlotBits = 11;
  static constexpr size_t kSlots = size_t{1} << kSlotBits;
  static constexpr unsigned kPageBits = 21;
  static constexpr size_t kPages = size_t{1} << 15;

  struct Slot {
    std::atomic<stream::Stream> stream;
    std::atomic<StreamCache*> cache;
  };

  static size_t SlotOf(uint64_t key) { return (key * 0x9e3779b97f4a7c15) >> (64 - kSlotBits); }
  static size_t SlotOf(stream::Stream stream) {
    return SlotOf(reinterpret_cast<uintptr_t>(stream));
  }
  static size_t PageOf(uintptr_t address) { return (address >> kPageBits) % kPages; }

  StreamCache& Make(uint64_t id, stream::Stream stream);
  void AddSlot(stream::Stream stream, StreamCache* cache);

  const bool chunked_;
  std::vector<std::unique_ptr<StreamCache>> caches_;
  std::unordered_map<uint64_t, StreamCache*> by_id_;
  std::unordered_map<stream::Stream, StreamCache*> attached_;
  alignas(64) std::array<Slot, kSlots> slots_{};  // A hash table, at most half full.
  std::array<std::atomic<StreamCache*>, kSlots> latest_by_id_{};  // The last that Open has given.
  std::array<std::atomic<StreamCache*>, kPages> owners_{};        // By PageOf.
};

}  // namespace mb::heap
