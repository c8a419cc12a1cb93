// The part of Heap that flushes free memory out of the stream caches: to the central list, where
// other streams and trims can take it, or to quarantine.

#include <utility>

#include "client/heap/heap.h"

namespace mb::heap {

MappedSegment& Heap::SegmentAt(uintptr_t address) {
  return std::prev(segments_.upper_bound(address))->second;
}

std::vector<MappedSegment*> Heap::SegmentsOverlapping(Range range) {
  std::vector<MappedSegment*> segments;
  for (auto at = std::prev(segments_.upper_bound(range.address));
       at != segments_.end() && at->first < range.end(); ++at) {
    segments.push_back(&at->second);
  }
  return segments;
}

FreeExtent Heap::ExtentOf(Range range, FenceSet fences) {
  const MappedSegment& first = SegmentAt(range.address);
  return {range, first.kind, chunk_space_ != nullptr ? 0 : first.base(), std::move(fences)};
}

// Moves the ranges that `take` removes from the cache's arena to the central list, behind one
// fence. Returns whether it moved any.
bool Heap::Flush(StreamCache& cache, const std::function<void(Arena&, std::vector<Range>&)>& take) {
  // A free may make an attached cache dirty at any moment, so that cannot be asked beforehand.
  const bool can_fence = CanFence(cache);
  std::vector<Range> ranges;
  std::unique_lock guard(cache.lock);
  const bool dirty = cache.dirty;
  if (dirty && !can_fence) return false;
  take(cache.arena, ranges);
  guard.unlock();
  if (ranges.empty()) return false;
  if (dirty && !RecordFence(cache) && cache.fault.ok()) {
    DeferUntilFenced(cache, ranges);
    return false;
  }
  AddToCentralList(cache, ranges);
  return true;
}

// Flushes the free blocks that may add up to idle segments in the central list. `kind` restricts
// that only on the ipc backing.
bool Heap::FlushIdle(StreamCache& cache, std::optional<BlockKind> kind) {
  const auto holds_a_chunk = [this](Range free) {
    const auto first = segments_.lower_bound(free.address);
    return first != segments_.end() && first->second.range().end() <= free.end();
  };
  return Flush(cache, [&](Arena& arena, std::vector<Range>& taken) {
    if (chunk_space_ != nullptr) {
      return arena.TakeEdgeAndLargeBlocks(kSegmentUnit.count(), holds_a_chunk, taken);
    }
    for (const BlockKind each : {BlockKind::kSmall, BlockKind::kLarge}) {
      if (kind.value_or(each) == each) arena.TakeIdleSpans(each, taken);
    }
  });
}

bool Heap::FlushAll(StreamCache& cache) { return Flush(cache, &Arena::TakeFreeBlocks); }

// Adds ranges that have left `cache`, behind its last fence. Quarantines them if it has faulted.
void Heap::AddToCentralList(StreamCache& cache, const std::vector<Range>& ranges) {
  FenceSet fences;
  const StreamFence last = cache.LastFence();
  fences.Add(last);
  if (fences.Poll() == FenceSet::Progress::kFaulted) {
    const absl::Status why = last.fence->Passed().status();
    MarkFaulted(cache, why.ok() ? absl::InternalError("a fence could not be queried") : why);
  }
  for (const Range& range : ranges) {
    if (cache.fault.ok()) {
      central_list_.Add(ExtentOf(range, fences));
    } else {
      Quarantine(range);
    }
  }
}

// `range` is never reused, and its segments never go back.
void Heap::Quarantine(Range range) {
  quarantined_bytes_ += range.size;
  for (MappedSegment* mapped : SegmentsOverlapping(range)) mapped->never_releasable = true;
}

// For a range whose work no fence covers. It is not reused, but its segments can still go back once
// they are otherwise idle.
void Heap::QuarantineUntilRelease(Range range) {
  quarantined_bytes_ += range.size;
  for (MappedSegment* mapped : SegmentsOverlapping(range)) {
    mapped->unfenced_bytes += Overlap(range, mapped->range()).size;
    mapped->unfenced = true;
  }
}

}  // namespace mb::heap
