// The part of Heap::SlowAllocation that makes room when no free block serves: a new segment, new
// chunks next to free bytes, or idle chunks remapped from elsewhere.

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "client/heap/slow_allocation.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

// A step of growth is a fraction of the heap, so that what the last step wastes is a fraction too.
constexpr Bytes kMinLargeStep = MiB(8);
constexpr Bytes kUsualLargeStep = MiB(64);
constexpr Bytes kMaxSmallStep = MiB(32);

// Each chunk costs driver calls, and a few are always partly empty. Both costs stay low if a chunk
// is the geometric mean of its stream's live bytes and this size.
constexpr Bytes kChunkScale = MiB(1);
// Near a cap, the free bytes in chunks that live blocks pin are lost to large blocks. Dividing the
// cap into many keeps that loss to a few percent.
constexpr uint64_t kChunksPerCap = 384;
constexpr Bytes kLargestChunk = MiB(64);
constexpr uint64_t kMaxChunksPerStep = 2048;

Bytes FractionOf(Bytes whole, uint64_t parts) {
  return RoundDown(Bytes(whole.count() / parts), kSegmentUnit);
}

}  // namespace

// Decides how much to ask the source for, and first releases idle segments that are of no use.
GrowthRequest Heap::SlowAllocation::PrepareGrowth(Lock& lock, bool refused) {
  if (!already_refused_) ++heap_.source_calls_.growth_requests;
  if (size_ > kMaxBlock) return {bytes_, bytes_, bytes_};
  if (refused) heap_.TrimLocked(lock, Bytes::Unlimited(), true, heap_.ReleaseDestination());
  if (heap_.chunk_space_ != nullptr) return ChunkGrowth(refused);
  GrowthRequest growth = SegmentGrowth();
  // Idle segments that cannot serve the request go back first. Below the peak that the heap has
  // already reached that would save nothing, and a repeated workload would only ask for them again.
  if (!refused && kind_ == BlockKind::kLarge &&
      heap_.reserved_.used + growth.preferred.count() > heap_.peak_since_trim_) {
    heap_.FlushIdle(*cache_, BlockKind::kSmall);
    heap_.ReleaseUnwanted(lock, [&](const MappedSegment& mapped) {
      return mapped.kind == BlockKind::kSmall || mapped.size() < size_;
    });
  }
  return growth;
}

Bytes Heap::SlowAllocation::MappedBytesOfKind() const {
  Bytes held;
  for (const auto& [base, mapped] : heap_.segments_) {
    if (mapped.kind == kind_) held += mapped.segment.size;
  }
  return held;
}

GrowthRequest Heap::SlowAllocation::SegmentGrowth() {
  const Bytes needed = RoundUp(Bytes(size_), kSegmentUnit);
  const Bytes held = MappedBytesOfKind();
  Bytes step = std::min(FractionOf(held, 8), kMaxSmallStep);
  if (kind_ == BlockKind::kLarge) {
    step = std::max(std::min(FractionOf(held, 32), kUsualLargeStep), FractionOf(held, 64));
    // A workload that is repeated lands differently among the segments that it has left. If it
    // keeps outgrowing them, larger steps end that.
    const std::lock_guard guard(cache_->lock);
    if (std::exchange(cache_->was_emptied, false)) ++heap_.regrowths_;
    if (heap_.regrowths_ > 0) {
      step = std::max(step, FractionOf(held, heap_.regrowths_ == 1 ? 32 : 16));
    }
    // More blocks of this size are the likeliest to follow.
    step = RoundUp(RoundDown(step, Bytes(size_)), kSegmentUnit);
    step = std::max({step, RoundUp(RoundDown(kMinLargeStep, Bytes(size_)), kSegmentUnit),
                     heap_.settings_.least_growth});
  }
  return {bytes_, needed, std::max(needed, step), {}, HasRoomAnywhere()};
}

Bytes Heap::SlowAllocation::ChunkSize() const {
  std::unique_lock guard(cache_->lock);
  const uint64_t used = cache_->usage.used;
  guard.unlock();
  const uint64_t live = std::min(MappedBytesOfKind().count(), used) + size_;
  const uint64_t cap = heap_.was_refused_ ? live : heap_.settings_.source->limit().count();
  const auto for_stream =
      static_cast<uint64_t>(std::sqrt(static_cast<double>(live) * kChunkScale.count()));
  const Bytes fraction(std::bit_floor(std::min(for_stream, cap / kChunksPerCap)));
  return std::max(std::clamp(fraction, kSegmentUnit, kLargestChunk),
                  RoundUp(Bytes(size_ / kMaxChunksPerStep), kSegmentUnit));
}

// Asks for whole chunks while the daemon has room to spare, and after a refusal for no more than is
// missing.
GrowthRequest Heap::SlowAllocation::ChunkGrowth(bool refused) {
  const Bytes chunk = ChunkSize();
  const auto step_after = [&](Range free) {
    const bool stitches = stitch_lack_ && free.end() == cache_->arena.growth_point(kind_);
    const Bytes missing =
        stitches ? *stitch_lack_ : std::max(Bytes(size_) - Bytes(free.size), Bytes(1));
    if (refused) return RoundUp(missing, kSegmentUnit);
    const Bytes least = kind_ == BlockKind::kLarge ? heap_.settings_.least_growth : Bytes();
    return RoundUp(std::max(missing, least), chunk);
  };
  const std::vector<GrowthSite> sites = GrowthSites(refused);
  const auto site = std::find_if(sites.begin(), sites.end(), [&](const GrowthSite& one) {
    return step_after(one.free).count() <= one.hole.size;
  });
  const Bytes step = step_after(site != sites.end() ? site->free : Range());
  GrowthRequest growth{bytes_, step, step, {}, !refused};
  for (Bytes left = step; !left.zero(); left -= chunk) {
    growth.chunks.push_back(std::min(left, chunk));
  }
  return growth;
}

// The places where chunks could go, those with the most free bytes first. Until the heap is
// refused, it grows only upwards, and only where that mixes neither kinds nor streams.
std::vector<Heap::SlowAllocation::GrowthSite> Heap::SlowAllocation::GrowthSites(bool refused) {
  const auto suits = [&](FreeExtent& extent) {
    if (refused) return extent.kind == kind_ || kind_ == BlockKind::kLarge;
    return extent.kind == kind_ &&
           extent.fences.Poll(OwnStreamId()) == FenceSet::Progress::kFinished;
  };
  std::vector<GrowthSite> sites;
  for (const auto& [start, size] : heap_.address_map_.holes()) {
    const Range hole{start, size};
    if (FreeExtent* above = refused ? heap_.central_list_.At(hole.end()) : nullptr;
        above != nullptr && suits(*above)) {
      sites.push_back({hole, above->range, false});
    }
    if (FreeExtent* below = heap_.central_list_.At(start - 1)) {
      if (suits(*below)) sites.push_back({hole, below->range});
      continue;
    }
    const std::lock_guard guard(cache_->lock);
    const std::optional<uint64_t> own =
        isolated_ ? std::nullopt : cache_->arena.FreeBytesAtSpanEnd(start, kind_);
    if (own || cache_->arena.growth_point(kind_) == start) {
      sites.push_back({hole, {start - own.value_or(0), own.value_or(0)}});
    }
  }
  std::stable_sort(sites.begin(), sites.end(), [](const GrowthSite& a, const GrowthSite& b) {
    return a.free.size > b.free.size;
  });
  return sites;
}

// Maps chunks where they make the most room for this request, or gives them back.
absl::Status Heap::SlowAllocation::MapAtBestSite(Lock& lock, std::vector<Segment> chunks,
                                                 bool refused) {
  const uint64_t total = TotalSize(chunks);
  absl::StatusOr<uintptr_t> start;
  if (const absl::Status selected = SelectCache(); !selected.ok()) {
    start = selected;
  } else {
    const std::vector<GrowthSite> sites = GrowthSites(refused);
    const auto site = std::find_if(sites.begin(), sites.end(),
                                   [&](const GrowthSite& one) { return total <= one.hole.size; });
    start = site != sites.end() ? site->Start(total) : heap_.FindOrReserveRunStart(total);
  }
  if (!start.ok()) {
    heap_.ReturnToSource(lock, chunks);
    return start.status();
  }
  MB_RETURN_IF_ERROR(heap_.MapChunks(lock, std::move(chunks), *start, kind_));
  if (absl::Status selected = SelectCache(); !selected.ok()) {
    if (heap_.closed_) heap_.ReleaseUnwanted(lock, [](const MappedSegment&) { return true; });
    return selected;
  }
  const std::lock_guard guard(cache_->lock);
  cache_->arena.SetGrowthPoint(kind_, *start + total);
  return absl::OkStatus();
}

// Idle chunks that make room for the request at one of the sites, or none if there are too few.
// Those whose work has finished are preferred.
std::vector<MappedSegment*> Heap::SlowAllocation::ChunksToMove() {
  std::vector<MappedSegment*> ready;
  std::vector<MappedSegment*> idle;
  for (auto& [base, mapped] : heap_.segments_) {
    const std::optional<FenceSet::Progress> progress = heap_.PollIdle(mapped);
    if (!progress || mapped.unfenced) continue;
    idle.push_back(&mapped);
    if (progress == FenceSet::Progress::kFinished) ready.push_back(&mapped);
  }
  std::vector<GrowthSite> sites = GrowthSites(/*refused=*/true);
  sites.push_back({.hole = {0, UINT64_MAX}});
  for (const std::vector<MappedSegment*>* candidates : {&ready, &idle}) {
    for (const GrowthSite& site : sites) {
      const Bytes missing = Bytes(size_) - Bytes(site.free.size);
      if (missing.count() > site.hole.size) continue;
      std::vector<MappedSegment*> chosen = *candidates;
      std::erase_if(chosen, [&](const MappedSegment* chunk) {
        return chunk->base() >= site.free.address && chunk->base() < site.free.end();
      });
      chosen = ChooseSegments(std::move(chosen), missing);
      Bytes total;
      for (const MappedSegment* chunk : chosen) total += chunk->segment.size;
      if (total < missing) break;
      if (total.count() <= site.hole.size) return chosen;
    }
  }
  return {};
}

// Remaps idle chunks next to each other. Returns whether it has moved chunks or waited for some, in
// which case the search is worth repeating.
absl::StatusOr<bool> Heap::SlowAllocation::MoveChunks(Lock& lock) {
  std::vector<MappedSegment*> chosen = ChunksToMove();
  if (chosen.empty()) return false;
  while (true) {
    FenceSet fences;
    for (const MappedSegment* chunk : chosen) {
      fences.Add(heap_.central_list_.FencesIfIdle(*chunk).value_or(FenceSet()));
    }
    if (fences.Poll() == FenceSet::Progress::kFinished) break;
    lock.unlock();
    fences.Wait();
    lock.lock();
    // A new search would merge these chunks with newer frees, and could wait for those for ever.
    MB_RETURN_IF_ERROR(SelectCache());
    chosen = ChunksToMove();
    if (chosen.empty()) return true;
  }
  moved_chunks_ = true;
  ++heap_.source_calls_.moves;
  std::vector<Segment> chunks = heap_.UnmapSegments(lock, chosen);
  if (!chunks.empty()) MB_RETURN_IF_ERROR(MapAtBestSite(lock, std::move(chunks), /*refused=*/true));
  return true;
}

absl::StatusOr<PlacementResult> Heap::SlowAllocation::Adopt(std::vector<Segment> granted) {
  const bool refused = std::exchange(already_refused_, false);
  Lock lock(heap_.mutex_);
  // The source may have made this grant from what another thread is still returning.
  UsageCounter& reserved = heap_.reserved_;
  reserved.used += TotalSize(granted);
  reserved.peak = std::max(reserved.peak, reserved.used - heap_.bytes_awaiting_source_);
  heap_.peak_since_trim_ = std::max(heap_.peak_since_trim_, reserved.used);
  ++heap_.source_calls_.growths;
  if (heap_.chunk_space_ != nullptr) {
    MB_RETURN_IF_ERROR(MapAtBestSite(lock, std::move(granted), refused));
    return PlaceLocked(lock, refused);
  }
  const Segment& segment = granted.front();
  heap_.AddSegment(segment, kind_);
  FreeExtent extent =
      heap_.ExtentOf({reinterpret_cast<uintptr_t>(segment.base), segment.size.count()});
  const absl::Status selected = SelectCache();
  if (selected.ok()) return AllocateFromExtent(std::move(extent));
  heap_.central_list_.Add(std::move(extent));
  heap_.ReleaseUnwanted(
      lock, [&](const MappedSegment& other) { return other.segment.base == segment.base; });
  return selected;
}

}  // namespace mb::heap
