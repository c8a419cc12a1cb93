// The part of Heap that handles frees which miss the warm path: on another stream than the block's
// own, on an unattached stream, or of a graph's memory.

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/heap/heap.h"
#include "client/heap/recording.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

absl::Status NotLiveError(uintptr_t address) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "%#x is not the start of a live block of this heap; it was freed already, or comes from "
      "elsewhere",
      address));
}

}  // namespace

absl::Status Heap::Free(void* block, std::optional<stream::Stream> stream) {
  if (block == nullptr || (stream ? TryFree(block, *stream) : TryFree(block))) {
    return absl::OkStatus();
  }
  MB_ASSIGN_OR_RETURN(const Lock lock, LockIfUsable());
  if (stream) stream = Canonical(*stream);
  MB_RETURN_IF_ERROR(FreeSlow(reinterpret_cast<uintptr_t>(block), stream));
  if (recording_ != nullptr) recording_->Freed(block, stream);
  return absl::OkStatus();
}

absl::Status Heap::FreeSlow(uintptr_t address, std::optional<stream::Stream> stream) {
  const auto stitched = stitched_blocks_.find(address);
  const Range whole{address};
  const std::span<const Range> pieces =
      stitched == stitched_blocks_.end() ? std::span(&whole, 1) : stitched->second;
  StreamCache* owner = caches_.OwnerOf(pieces.front().address);
  if (owner == nullptr) return NotLiveError(address);
  if (!stream && !owner->stream_is_alive()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the stream of block %#x is not attached and may be gone; name the stream to free it on",
        address));
  }
  const absl::StatusOr<ResolvedStream> resolved =
      ResolveForFree(*owner, stream.value_or(owner->stream));
  bool was_live = true;
  for (const Range& piece : pieces) {
    if (resolved.ok()) {
      was_live &= FreeFrom(*owner, piece.address, *resolved);
    } else if (const std::optional<Range> range = owner->ExtractLiveBlock(piece.address)) {
      // The driver can tell nothing about the stream, so nothing can be proved about the block.
      TakeAllocatingGraph(piece.address);
      Quarantine(*range);
    }
  }
  if (stitched != stitched_blocks_.end()) stitched_blocks_.erase(stitched);
  return was_live ? absl::OkStatus() : NotLiveError(address);
}

// Like ResolveStream, but on the warm stream of the block's owner with no more driver calls than
// the warm path makes.
absl::StatusOr<Heap::ResolvedStream> Heap::ResolveForFree(StreamCache& owner,
                                                          stream::Stream stream) {
  if (owner.warm && owner.stream == stream && owner.deferred.empty()) {
    const std::lock_guard guard(owner.lock);
    if (owner.CallFollowsEarlierFrees()) return ResolvedStream{stream, &owner};
  }
  return ResolveStream(stream);
}

// Frees the block at `address`, which is live in `owner`, on the stream `resolved`. False if
// another thread has freed the block first.
bool Heap::FreeFrom(StreamCache& owner, uintptr_t address, const ResolvedStream& resolved) {
  // So that no thread reuses the block without a fence; see ClaimForThisThread.
  if (resolved.cache != nullptr && resolved.cache->stream == kLegacyStream &&
      resolved.cache->thread != stream::ThreadNumber()) {
    resolved.cache->SetThread(0);
  }
  const std::shared_ptr<GraphMemory> allocating_graph = TakeAllocatingGraph(address);
  const bool ordinary =
      allocating_graph == nullptr && resolved.capture == nullptr && resolved.cache != nullptr;
  if (ordinary && resolved.cache == &owner && owner.fault.ok()) {
    std::unique_lock guard(owner.lock);
    BlockNode** link = owner.arena.FindLive(address);
    if (link == nullptr) return false;
    const bool notify = owner.FreeInPlace(link);
    owner.dirty = true;
    guard.unlock();
    if (notify) NotifyIdle();
  } else {
    const std::optional<Range> range = owner.ExtractLiveBlock(address);
    if (!range) return false;
    if (!ordinary) {
      FreeToGraphs(ExtentOf(*range), allocating_graph, resolved);
      return true;
    }
    AddForeignBlock(*resolved.cache, *range);
  }
  if (!resolved.cache->attached() && !resolved.fence_forbidden) RecordFence(*resolved.cache);
  return true;
}

// Takes a block that was allocated on another stream and freed on this cache's. It becomes an idle
// span here, and coalesces with its old neighbours in the central list when some stream runs short.
void Heap::AddForeignBlock(StreamCache& cache, Range range) {
  if (!cache.fault.ok()) return Quarantine(range);
  std::unique_lock guard(cache.lock);
  cache.arena.AddSpan(range, BlockKindOf(range.size), cache.chunked);
  cache.dirty = true;
  const bool notify = std::exchange(cache.notify_on_idle, false);
  guard.unlock();
  cache.has_foreign_blocks = true;
  if (notify) NotifyIdle();
}

// For Close: frees all of a cache's blocks, and moves its memory out.
void Heap::CloseCache(StreamCache& cache) {
  cache.DisableWarmPath();
  ResolvedStream resolved{cache.stream, &cache, nullptr, /*fence_forbidden=*/true};
  if (cache.attached()) resolved.capture = ResolveStream(cache.stream).value_or(resolved).capture;
  std::unique_lock guard(cache.lock);
  const std::vector<uintptr_t> live = cache.arena.LiveAddresses();
  guard.unlock();
  std::vector<Range> ranges;
  for (const uintptr_t address : live) {
    const Range range = *cache.ExtractLiveBlock(address);
    const std::shared_ptr<GraphMemory> allocating_graph = TakeAllocatingGraph(address);
    if (allocating_graph != nullptr || resolved.capture != nullptr) {
      FreeToGraphs(ExtentOf(range), allocating_graph, resolved);
    } else {
      ranges.push_back(range);
    }
  }
  if (cache.capture != nullptr) AbandonCapture(cache);
  const bool fenced = CanFence(cache) && RecordFence(cache);
  ReleaseDeferred(cache, fenced);
  // Without a new fence, the cache's last one never covers the blocks that were live, and covers
  // the free blocks only if the cache is not dirty.
  const size_t uncovered = fenced ? 0 : cache.IsDirty() ? SIZE_MAX : ranges.size();
  for (const Range& range : cache.TakeFreeBlocks()) ranges.push_back(range);
  for (size_t i = 0; i < std::min(uncovered, ranges.size()); ++i) {
    for (MappedSegment* mapped : SegmentsOverlapping(ranges[i])) mapped->unfenced = true;
  }
  AddToCentralList(cache, ranges);
}

}  // namespace mb::heap
