#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "client/heap/arena.h"

namespace mb::heap {

// The address ranges that a heap has reserved, and their holes: the parts where no chunk is mapped.
// Addresses and sizes are multiples of 2 MiB.
// Invariant: the last 2 MiB of a range are no hole, so chunks of two ranges never touch.
// Threads: one at a time.
class AddressPlan {
 public:
  // How large a range must be to hold `size` bytes of chunks.
  static uint64_t RangeFor(uint64_t size);

  void AddRange(Range range);
  // Forgets the ranges without a chunk, as long as more than `keep` ranges remain.
  std::vector<Range> TakeEmptyRanges(size_t keep);

  // `part` lies within one hole.
  void Fill(Range part);
  void Vacate(Range part);

  // Where `size` bytes can start a run of chunks that has most room to grow without taking the room
  // of the run below it.
  std::optional<uintptr_t> OpenGround(uint64_t size) const;

  // Each one's size, by its address.
  const std::map<uintptr_t, uint64_t>& holes() const { return holes_; }

 private:
  std::map<uintptr_t, uint64_t> ranges_;
  std::map<uintptr_t, uint64_t> holes_;
};

}  // namespace mb::heap
