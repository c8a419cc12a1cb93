// The part of Heap::SlowAllocation that serves an allocation from memory that the heap already has:
// the stream's own cache, the central list, and other streams' caches.

#include "client/heap/slow_allocation.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/heap/recording.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::heap {
namespace {

// Once a stream has missed this often after others stole its idle memory, it keeps that memory,
// unless growth is refused. Otherwise busy streams would take turns with one segment for ever.
constexpr int kMissesToStopStealing = 2;

// Bounds the fence queries of one search, while growing is still an alternative.
constexpr int kMaxFencePolls = 32;

// The stream id of the cache for blocks that unattached streams allocate while they capture. The
// driver does not tell a capturing stream's own id.
constexpr uint64_t kCaptureCacheId = (uint64_t{1} << 63) + 1;

}  // namespace

Heap::SlowAllocation::SlowAllocation(Heap& heap, uint64_t bytes, stream::Stream stream,
                                     MemberState* member)
    : heap_(heap),
      bytes_(bytes),
      size_(RoundUp(bytes_, Bytes(kGranule)).count()),
      kind_(BlockKindOf(size_)),
      stream_(stream),
      member_(member) {}

absl::StatusOr<PlacementResult> Heap::SlowAllocation::Place(bool refused) {
  already_refused_ = refused;
  MB_ASSIGN_OR_RETURN(Lock lock, heap_.LockIfUsable());
  heap_.was_refused_ |= refused;
  if (SelectWarmCache()) {
    if (std::optional<PlacementResult> outcome = TryOwnCache()) return *outcome;
  }
  return PlaceLocked(lock, refused);
}

absl::StatusOr<PlacementResult> Heap::SlowAllocation::PlaceLocked(Lock& lock, bool refused) {
  while (true) {
    MB_RETURN_IF_ERROR(SelectCache());
    if (std::optional<PlacementResult> outcome = TryOwnCache()) return *outcome;
    if (size_ > kMaxBlock) return PrepareGrowth(lock, refused);
    if (std::exchange(cache_->was_stolen_from, false)) ++cache_->misses_after_steal;
    if (AbsorbAdjacentExtents()) {
      if (std::optional<PlacementResult> outcome = TryOwnCache()) return *outcome;
    }
    // After a refusal FindExtent takes all free blocks out of the cache.
    if (refused && StitchInNewAlias(refused)) return Placed{};
    if (std::optional<FreeExtent> extent = FindExtent(refused)) {
      if (cache_->fault.ok()) {
        if (OrderAfterFences(*extent, lock)) return AllocateFromExtent(*std::move(extent));
        continue;
      }
      heap_.central_list_.Add(*std::move(extent));
    }
    MB_RETURN_IF_ERROR(CheckFault());
    if (!refused && StitchInNewAlias(refused)) return Placed{};
    if (refused && heap_.chunk_space_ != nullptr) {
      MB_ASSIGN_OR_RETURN(const bool moved, MoveChunks(lock));
      if (moved) continue;
    }
    return PrepareGrowth(lock, refused);
  }
}

bool Heap::SlowAllocation::HasFallback() const {
  const std::lock_guard lock(heap_.mutex_);
  return HasRoomAnywhere();
}

// Like SelectCache, but only for a warm cache, and with no more driver calls than the warm path
// makes. The warm path also misses if the arena is out of block nodes, or if the block is stitched.
bool Heap::SlowAllocation::SelectWarmCache() {
  StreamCache* cache = heap_.caches_.Attached(stream_);
  if (cache == nullptr) return false;
  const std::lock_guard guard(cache->lock);
  if (!cache->warm || !cache->CallFollowsEarlierFrees()) return false;
  cache_ = cache;
  counted_member_ = member_ != nullptr ? member_ : cache->oldest_member;
  isolated_ = false;
  return true;
}

// Finds the cache to allocate in and the member to count against. The result is valid only until
// the heap's lock is released.
absl::Status Heap::SlowAllocation::SelectCache() {
  if (heap_.closed_) return absl::FailedPreconditionError("the heap has been destroyed");
  MB_ASSIGN_OR_RETURN(resolved_, heap_.ResolveStream(stream_));
  if (resolved_.capture_failed) {
    return absl::FailedPreconditionError("the stream's capture has failed; end it first");
  }
  cache_ = resolved_.cache != nullptr ? resolved_.cache
                                      : &heap_.caches_.Open(kCaptureCacheId, CU_STREAM_PER_THREAD);
  if (cache_->attached() && !cache_->checks_captures && resolved_.capture != cache_->capture) {
    return absl::FailedPreconditionError(
        "the stream is capturing, and its members skip the capture check; call BeginCapture on one "
        "first, or attach it without that option");
  }
  isolated_ = resolved_.capture != nullptr || !heap_.ClaimForThisThread(*cache_);
  resolved_.fence_forbidden |= isolated_;
  counted_member_ = member_ != nullptr ? member_ : cache_->oldest_member;
  if (counted_member_ == nullptr) counted_member_ = &cache_->no_member;
  return CheckFault();
}

absl::Status Heap::SlowAllocation::CheckFault() const {
  if (cache_->fault.ok()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrFormat("stream %p has faulted, and its memory is quarantined: %s", stream_,
                      cache_->fault.message()));
}

// Allocates from the cache's own free blocks, or refuses at the member's limit. Nothing on a miss.
std::optional<PlacementResult> Heap::SlowAllocation::TryOwnCache() {
  std::unique_lock guard(cache_->lock);
  if (!counted_member_->Admits(size_)) return RefuseAtLimit(guard);
  if (isolated_ || size_ > kMaxBlock) return std::nullopt;
  cache_->arena.ConsolidateFastBins();
  cache_->arena.ReserveNodes();
  BlockNode* from = cache_->arena.Find(size_);
  if (from == nullptr) {
    guard.unlock();
    return StitchInKnownAlias() ? std::optional<PlacementResult>(Placed{}) : std::nullopt;
  }
  block_ = cache_->AllocateFrom(from, size_, *counted_member_, counted_member_->cache == nullptr);
  return Placed{};
}

// Moves into the cache the central list's extents that are adjacent to its spans and need no wait,
// such as new chunks, so that its free blocks coalesce with them. Returns whether there were any.
bool Heap::SlowAllocation::AbsorbAdjacentExtents() {
  if (heap_.chunk_space_ == nullptr || isolated_) return false;
  const std::vector<FreeExtent> extents = heap_.central_list_.TakeIf([&](FreeExtent& extent) {
    std::unique_lock guard(cache_->lock);
    if (!cache_->arena.Touches(extent.range, extent.kind)) return false;
    guard.unlock();
    return extent.fences.Poll(OwnStreamId()) == FenceSet::Progress::kFinished;
  });
  for (const FreeExtent& extent : extents) {
    heap_.caches_.NoteOwner(extent.range, *cache_);
    const std::lock_guard guard(cache_->lock);
    cache_->arena.AddSpan(extent.range, extent.kind, /*join=*/true);
    cache_->dirty |= !extent.fences.all().empty();
  }
  if (!cache_->stream_is_alive() && cache_->IsDirty()) heap_.RecordFence(*cache_);
  return !extents.empty();
}

// Looks for an extent, trying the cheapest places first. A graph may be launched on any stream, so
// a capture cannot rely on the order of its own stream, and reaches that stream's free blocks only
// through the central list.
std::optional<FreeExtent> Heap::SlowAllocation::FindExtent(bool refused) {
  if (resolved_.capture != nullptr) {
    FreeExtentList& reusable = resolved_.capture->ReusableOn(stream_);
    if (std::optional<FreeExtent> extent = TakeAnyFit(reusable)) {
      reusable.SplitOffTail(*extent, size_);
      heap_.graph_bytes_ -= size_;
      reusing_graph_memory_ = true;
      return extent;
    }
  }
  if (std::optional<FreeExtent> extent = TakeReadyExtent()) return extent;
  if (isolated_ ? heap_.FlushAll(*cache_)
                : heap_.chunk_space_ == nullptr && heap_.FlushIdle(*cache_, kind_)) {
    if (std::optional<FreeExtent> extent = TakeReadyExtent()) return extent;
  }
  for (const std::unique_ptr<StreamCache>& other : heap_.caches_.all()) {
    if (other.get() == cache_ || !StealFrom(*other)) continue;
    if (std::optional<FreeExtent> extent = TakeReadyExtent()) return extent;
  }
  return refused ? TakeLastResort() : std::nullopt;
}

// Moves idle memory of another stream to the central list. Chunks need not be whole to be of use,
// so on the vmm backing this takes no more than a step of growth would bring. An unattached stream
// may be gone, and gives up all, so that what many such streams have left joins up again.
bool Heap::SlowAllocation::StealFrom(StreamCache& other) {
  if (other.misses_after_steal >= kMissesToStopStealing && !other.has_foreign_blocks) return false;
  bool taken = false;
  if (heap_.chunk_space_ == nullptr || other.has_foreign_blocks || !other.attached()) {
    taken = heap_.FlushIdle(other, kind_);
  } else if (std::unique_lock guard(other.lock); other.arena.HasRoom(kind_, size_)) {
    guard.unlock();
    const uint64_t most = RoundUp(Bytes(size_), ChunkSize()).count();
    taken = heap_.Flush(other, [&](Arena& arena, std::vector<Range>& ranges) {
      arena.TakeBestFit(size_, most, ranges);
    });
  }
  if (!taken) return false;
  other.was_stolen_from = true;
  other.has_foreign_blocks = false;
  return true;
}

// The stream whose unfinished work this allocation need not wait for, if any.
std::optional<uint64_t> Heap::SlowAllocation::OwnStreamId() const {
  return isolated_ ? std::nullopt : std::optional(cache_->last_fence.stream_id);
}

// An extent that would not make this stream wait for another.
std::optional<FreeExtent> Heap::SlowAllocation::TakeReadyExtent() {
  int polls = 0;
  return heap_.central_list_.Take(kind_, size_, [&](FreeExtent& extent) {
    return extent.fences.all().empty() ||
           (++polls <= kMaxFencePolls &&
            extent.fences.Poll(OwnStreamId()) != FenceSet::Progress::kRunning);
  });
}

// The best fit in `list`, whatever its fences, and of the other kind if need be.
std::optional<FreeExtent> Heap::SlowAllocation::TakeAnyFit(FreeExtentList& list) const {
  const auto any = [](FreeExtent&) { return true; };
  std::optional<FreeExtent> extent = list.Take(kind_, size_, any);
  return extent ? extent
                : list.Take(kind_ == BlockKind::kSmall ? BlockKind::kLarge : BlockKind::kSmall,
                            size_, any);
}

// For when growth has been refused: flushes every cache, and takes an extent even if the stream
// must wait for it.
std::optional<FreeExtent> Heap::SlowAllocation::TakeLastResort() {
  heap_.ForceDeferredFrees();
  for (const std::unique_ptr<StreamCache>& cache : heap_.caches_.all()) heap_.FlushAll(*cache);
  std::optional<FreeExtent> extent = TakeReadyExtent();
  if (!extent) extent = heap_.central_list_.Take(kind_, size_, [](FreeExtent&) { return true; });
  // A small block among large ones would pin its chunk once they have gone.
  const bool would_move =
      kind_ == BlockKind::kSmall && heap_.chunk_space_ != nullptr && !moved_chunks_;
  if (!extent && (!would_move || ChunksToMove().empty())) extent = TakeAnyFit(heap_.central_list_);
  if (!extent) return extent;
  if (MappedSegment& first = heap_.SegmentAt(extent->range.address);
      heap_.chunk_space_ == nullptr && extent->range.size == first.size()) {
    extent->kind = first.kind = kind_;
  }
  // The other streams have just lost all their free blocks, and will be back for some.
  const Bytes half = RoundDown(Bytes(extent->range.size / 2), Bytes(kGranule));
  heap_.central_list_.SplitOffTail(*extent, std::max(size_, half.count()));
  return extent;
}

// Makes the stream's later work follow the extent's fences. If that fails, or has to be done by
// waiting here, the extent is no longer the caller's and the search starts again.
bool Heap::SlowAllocation::OrderAfterFences(FreeExtent& extent, Lock& lock) {
  const FenceSet::Progress progress = extent.fences.Poll(OwnStreamId());
  if (progress == FenceSet::Progress::kFinished) return true;
  if (progress == FenceSet::Progress::kFaulted) {
    heap_.Quarantine(extent.range);
    return false;
  }
  const FenceSet fences = extent.fences;
  if (!resolved_.fence_forbidden &&
      std::all_of(fences.all().begin(), fences.all().end(), [&](const StreamFence& stream_fence) {
        return stream_fence.fence->MakeStreamWait(stream_).ok();
      })) {
    return true;
  }
  heap_.central_list_.Add(std::move(extent));
  lock.unlock();
  fences.Wait();
  lock.lock();
  return false;
}

// Adds `extent` to the cache, and carves the block from it. An isolated allocation takes only what
// it needs, and keeps that apart from the cache's free blocks. In a capture, the block passes to
// the graph.
PlacementResult Heap::SlowAllocation::AllocateFromExtent(FreeExtent extent) {
  const bool capturing = resolved_.capture != nullptr;
  const bool unfinished = !extent.fences.all().empty();
  heap_.SegmentAt(extent.range.address).release_scheduled = false;
  if (isolated_) heap_.central_list_.SplitOffTail(extent, size_);
  std::unique_lock guard(cache_->lock);
  if (!counted_member_->Admits(size_)) {
    PlacementResult refusal = RefuseAtLimit(guard);
    if (std::exchange(reusing_graph_memory_, false)) {
      heap_.FreeToGraphs(std::move(extent), resolved_.capture, resolved_);
    } else {
      heap_.central_list_.Add(std::move(extent));
    }
    return refusal;
  }
  BlockNode* span = cache_->arena.AddSpan(extent.range, kind_, cache_->chunked && !isolated_);
  block_ = cache_->AllocateFrom(span, size_, *counted_member_,
                                capturing || counted_member_->cache == nullptr);
  cache_->dirty |= unfinished;
  guard.unlock();
  heap_.caches_.NoteOwner(extent.range, *cache_);
  if (capturing) {
    heap_.captured_blocks_[extent.range.address] = resolved_.capture;
    resolved_.capture->used = true;
  }
  if (unfinished && !cache_->stream_is_alive()) heap_.RecordFence(*cache_);
  heap_.SampleUsage();
  return Placed{};
}

PlacementResult Heap::SlowAllocation::RefuseAtLimit(std::unique_lock<BiasedLock>& guard) {
  const Bytes used(counted_member_->usage.used);
  const Bytes max(counted_member_->max);
  guard.unlock();
  if (!already_refused_) ++counted_member_->refusals;
  const Bytes shortfall = Bytes(size_) - (max - used);
  const char* noun = heap_.settings_.kind == DomainKind::kCache ? "scope" : "member";
  const std::string name =
      counted_member_->name.empty() ? "" : absl::StrCat(" (", Quote(counted_member_->name), ")");
  return LimitRefusal{
      counted_member_->id,
      bytes_,
      max,
      shortfall,
      heap_.SampleUsage(),
      absl::StrFormat("%s %d%s asked for %s with %s of its max of %s in use, and is short by %s; "
                      "free some of its blocks or give it a higher max",
                      noun, counted_member_->id, name, FormatBytes(bytes_), FormatBytes(used),
                      FormatBytes(max), FormatBytes(shortfall))};
}

bool Heap::SlowAllocation::HasRoomAnywhere() const {
  if (size_ > kMaxBlock) return false;
  const auto& caches = heap_.caches_.all();
  return heap_.central_list_.HasRoom(size_) ||
         std::any_of(caches.begin(), caches.end(), [&](const auto& cache) {
           std::unique_lock guard(cache->lock);
           if (!cache->arena.HasRoom(size_)) return false;
           if (!cache->dirty || (cache.get() == cache_ && !isolated_)) return true;
           guard.unlock();
           return heap_.CanFence(*cache);
         });
}

absl::StatusOr<void*> Heap::Allocate(uint64_t bytes, stream::Stream stream, Duration wait) {
  if (void* block = TryAllocate(bytes, stream)) return block;
  return AllocateSlow(bytes, Canonical(stream), nullptr, wait);
}

absl::StatusOr<void*> Heap::AllocateSlow(uint64_t bytes, stream::Stream stream, MemberState* member,
                                         Duration wait) {
  if (bytes == 0 || fork_detector_.inherited()) {
    MB_RETURN_IF_ERROR(LockIfUsable().status());
    return nullptr;
  }
  SlowAllocation allocation(*this, bytes, stream, member);
  MB_RETURN_IF_ERROR(settings_.source->Serve(allocation, wait));
  const std::lock_guard lock(mutex_);
  if (recording_ != nullptr) recording_->Allocated(allocation.block(), bytes, stream);
  return allocation.block();
}

}  // namespace mb::heap
