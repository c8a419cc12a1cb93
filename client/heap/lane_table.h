#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "client/heap/lane.h"

namespace mb::heap {

// A heap's lanes, by stream and by address.
// Ownership: a lane lasts as long as the table, but an empty one may pass to another stream.
// Threads: the two guesses need no lock and write nothing; the rest needs the heap's lock.
class LaneTable {
 public:
  explicit LaneTable(bool chunked) : chunked_(chunked) {}

  // These may be null or wrong, which shows under the lane's lock.
  Lane* GuessAttached(stream::Stream stream) const {
    for (size_t slot = SlotOf(stream);; slot = (slot + 1) % kSlots) {
      Lane* lane = slots_[slot].lane.load(std::memory_order_acquire);
      if (lane == nullptr || slots_[slot].stream.load(std::memory_order_relaxed) == stream) {
        return lane;
      }
    }
  }
  Lane* GuessOwner(uintptr_t address) const {
    return owners_[PageOf(address)].load(std::memory_order_acquire);
  }

  Lane* Attached(stream::Stream stream) const;
  // The lane of the newest stream that has had this handle in the calling thread, or null. That
  // stream may have been destroyed since, and the handle given to another.
  Lane* LatestWithHandle(stream::Stream stream) const;
  // The lane in which a block is live at `address`, or null.
  Lane* OwnerOf(uintptr_t address) const;

  // The lane of the stream with `id`, which has the handle `stream`.
  Lane& Open(uint64_t id, stream::Stream stream);

  // Call after a lane has gained its first member or lost its last.
  void NoteAttachment(Lane& lane);
  void NoteOwner(Range range, Lane& lane);

  const std::vector<std::unique_ptr<Lane>>& all() const { return lanes_; }

 private:
  static constexpr unsigned kSlotBits = 11;
  static constexpr size_t kSlots = size_t{1} << kSlotBits;
  static constexpr unsigned kPageBits = 21;
  static constexpr size_t kPages = size_t{1} << 15;

  struct Slot {
    std::atomic<stream::Stream> stream;
    std::atomic<Lane*> lane;
  };

  static size_t SlotOf(stream::Stream stream) {
    return (reinterpret_cast<uintptr_t>(stream) * 0x9e3779b97f4a7c15) >> (64 - kSlotBits);
  }
  static size_t PageOf(uintptr_t address) { return (address >> kPageBits) % kPages; }

  void AddSlot(stream::Stream stream, Lane* lane);

  const bool chunked_;
  std::vector<std::unique_ptr<Lane>> lanes_;
  std::unordered_map<uint64_t, Lane*> by_id_;
  std::unordered_map<stream::Stream, Lane*> attached_;
  alignas(64) std::array<Slot, kSlots> slots_{};  // At most half full.
  std::array<std::atomic<Lane*>, kPages> owners_{};
};

}  // namespace mb::heap
