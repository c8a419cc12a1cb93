#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "client/heap/arena/arena.h"
#include "client/heap/fence_set.h"
#include "client/heap/mapped_segment.h"

// Keeps the free ranges of a heap's memory that belong to no CUDA stream's cache.
namespace mb::heap {

// A range of free memory that is in no stream's cache, with the fences that must pass before it is
// reused. It lies in one segment, or in chunks that are mapped back to back.
struct FreeExtent {
  Range range;
  BlockKind kind = BlockKind::kLarge;
  uintptr_t segment_base = 0;  // Zero for chunks, so that extents coalesce across them.
  FenceSet fences;
};

// A set of free extents that coalesces neighbours and finds the best fit. A Heap has one as its
// central free list: memory passes through it from one stream to another, and the parts of a
// segment that several streams have used join up again there. A captured graph has others for its
// temporaries.
// Threads: one at a time.
class FreeExtentList {
 public:
  void Add(FreeExtent extent);

  // Removes the smallest extent of `kind` that holds `size` and that `accept` takes.
  std::optional<FreeExtent> Take(BlockKind kind, uint64_t size,
                                 const std::function<bool(FreeExtent&)>& accept);

  // Removes every extent that `accept` takes.
  std::vector<FreeExtent> TakeIf(const std::function<bool(FreeExtent&)>& accept);

  bool HasRoom(uint64_t size) const;
  // The extent that holds `address`, or null. Only its fences may be changed.
  FreeExtent* At(uintptr_t address);

  // Shortens `extent`, which is not in the list, to `size` bytes, and adds the rest to the list.
  void SplitOffTail(FreeExtent& extent, uint64_t size);

  // Removes the free bytes of a segment, splitting the extents that reach beyond it.
  std::vector<Range> TakeAllOf(const MappedSegment& mapped);

  // If no byte of the segment is in use, the fences that must pass before it is unmapped.
  std::optional<FenceSet> FencesIfIdle(const MappedSegment& mapped);

 private:
  using Extents = std::map<uintptr_t, FreeExtent>;
  using SizeKey = std::tuple<BlockKind, uint64_t, uintptr_t>;

  static SizeKey KeyOf(const FreeExtent& extent) {
    return {extent.kind, extent.range.size, extent.range.address};
  }
  FreeExtent Remove(Extents::iterator at);
  Extents::iterator FirstEndingAfter(uintptr_t address);

  Extents by_address_;
  std::set<SizeKey> by_size_;
};

}  // namespace mb::heap
