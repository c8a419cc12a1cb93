#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "client/heap/arena/arena.h"

namespace mb::heap {

// Tracks the virtual address ranges that a heap has reserved on the vmm backing, and their holes:
// the parts where no chunk of device memory is mapped. It only keeps records, and calls no driver.
// Addresses and sizes are multiples of 2 MiB.
// Invariant: the last 2 MiB of a range are a guard that is never part of a hole, so chunks of two
// ranges never touch.
// Threads: one at a time.
class AddressMap {
 public:
  // How large a range must be to hold `size` bytes of chunks.
  static uint64_t RangeSizeFor(uint64_t size);

  void AddRange(Range range);
  // Removes and returns ranges in which no chunk is mapped, as long as more than `keep` ranges
  // remain.
  std::vector<Range> TakeEmptyRanges(size_t keep);

  // For MarkMapped, `part` must lie within one hole.
  void MarkMapped(Range part);
  void MarkUnmapped(Range part);

  // Where to start a new run of adjacent chunks, `size` bytes long, or nothing if no hole is large
  // enough. It picks the middle of the largest hole, so that both the new run and the run below it
  // can grow, or the hole's start if that is also the start of a range.
  std::optional<uintptr_t> FindRunStart(uint64_t size) const;

  // The size of each hole, by its address.
  const std::map<uintptr_t, uint64_t>& holes() const { return holes_; }

 private:
  std::map<uintptr_t, uint64_t> ranges_;
  std::map<uintptr_t, uint64_t> holes_;
};

}  // namespace mb::heap
