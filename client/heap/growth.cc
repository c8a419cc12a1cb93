// How an allocation that no free block serves gets its room: a new segment, new chunks next to free
// bytes, or idle chunks from elsewhere.

#include <algorithm>
#include <bit>
#include <utility>

#include "client/heap/request.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

// Steps are a share of the heap, so that what the last one wastes is a share too.
constexpr Bytes kLeastLargeStep = MiB(8);
constexpr Bytes kUsualLargeStep = MiB(64);
constexpr Bytes kMostSmallStep = MiB(32);

// Near a cap, the free bytes in chunks that live blocks pin are lost to large blocks. Chunks of
// this share of a stream's live bytes keep that to a few percent.
constexpr uint64_t kChunksInALane = 384;
constexpr Bytes kLargestChunk = MiB(64);
constexpr uint64_t kMostChunksInAStep = 2048;

Bytes ShareOf(Bytes whole, uint64_t parts) {
  return RoundDown(Bytes(whole.count() / parts), kSegmentUnit);
}

}  // namespace

Growth Heap::Request::AskForGrowth(Lock& lock, bool refused) {
  if (!second_look_) ++heap_.traffic_.growth_requests;
  if (size_ > kMaxBlock) return {bytes_, bytes_, bytes_};
  if (refused) heap_.TrimLocked(lock, Bytes::Unlimited(), true, heap_.HomeOfUnwanted());
  if (heap_.space_ != nullptr) return ChunkGrowth(refused);
  Growth growth = SegmentGrowth();
  // Idle segments that cannot serve the request go back first. Below the level that the heap has
  // already reached that would save nothing, and a repeated workload would only ask for them again.
  if (!refused && kind_ == Kind::kLarge &&
      heap_.reserved_.used + growth.preferred.count() > heap_.level_) {
    heap_.GatherIdle(*lane_, Kind::kSmall);
    heap_.Dismiss(lock, [&](const Holding& holding) {
      return holding.kind == Kind::kSmall || holding.size() < size_;
    });
  }
  return growth;
}

Bytes Heap::Request::HeldOfKind() const {
  Bytes held;
  for (const auto& [base, holding] : heap_.holdings_) {
    if (holding.kind == kind_) held += holding.segment.size;
  }
  return held;
}

Growth Heap::Request::SegmentGrowth() {
  const Bytes needed = RoundUp(Bytes(size_), kSegmentUnit);
  const Bytes held = HeldOfKind();
  Bytes step = std::min(ShareOf(held, 8), kMostSmallStep);
  if (kind_ == Kind::kLarge) {
    step = std::max(std::min(ShareOf(held, 32), kUsualLargeStep), ShareOf(held, 64));
    // A workload that is repeated lands differently among the segments that it has left. If it
    // keeps outgrowing them, larger steps end that.
    const std::lock_guard guard(lane_->lock);
    if (std::exchange(lane_->emptied, false)) ++heap_.encores_;
    if (heap_.encores_ > 0) step = std::max(step, ShareOf(held, heap_.encores_ == 1 ? 32 : 16));
    // More blocks of this size are the likeliest to follow.
    step = RoundUp(RoundDown(step, Bytes(size_)), kSegmentUnit);
    step = std::max({step, RoundUp(RoundDown(kLeastLargeStep, Bytes(size_)), kSegmentUnit),
                     heap_.settings_.least_growth});
  }
  return {bytes_, needed, std::max(needed, step), {}, HasRoomAnywhere()};
}

Bytes Heap::Request::ChunkSize() const {
  std::unique_lock guard(lane_->lock);
  const uint64_t used = lane_->meter.used;
  guard.unlock();
  const Bytes share(
      std::bit_floor((std::min(HeldOfKind().count(), used) + size_) / kChunksInALane));
  return std::max(std::clamp(share, kSegmentUnit, kLargestChunk),
                  RoundUp(Bytes(size_ / kMostChunksInAStep), kSegmentUnit));
}

// Whole chunks while the daemon has room to spare, and then no more than is missing.
Growth Heap::Request::ChunkGrowth(bool refused) {
  const Bytes chunk = ChunkSize();
  const auto step_after = [&](uint64_t free) {
    const Bytes missing = std::max(Bytes(size_) - Bytes(free), Bytes(1));
    if (refused) return RoundUp(missing, kSegmentUnit);
    const Bytes least = kind_ == Kind::kLarge ? heap_.settings_.least_growth : Bytes();
    return RoundUp(std::max(missing, least), chunk);
  };
  const std::vector<Site> sites = Sites(refused);
  const auto site = std::find_if(sites.begin(), sites.end(), [&](const Site& one) {
    return step_after(one.free.size).count() <= one.hole.size;
  });
  const Bytes step = step_after(site != sites.end() ? site->free.size : 0);
  Growth growth{bytes_, step, step, {}, !refused};
  for (Bytes left = step; !left.zero(); left -= chunk)
    growth.chunks.push_back(std::min(left, chunk));
  return growth;
}

// Those with the most free bytes come first. Until the heap is refused, it grows only upwards, and
// only where that mixes neither kinds nor streams.
std::vector<Heap::Request::Site> Heap::Request::Sites(bool refused) {
  const auto suits = [&](Piece& piece) {
    if (refused) return piece.kind == kind_ || kind_ == Kind::kLarge;
    return piece.kind == kind_ && piece.marks.Poll(OwnId()) == Marks::Progress::kFinished;
  };
  std::vector<Site> sites;
  for (const auto& [start, size] : heap_.plan_.holes()) {
    const Range hole{start, size};
    if (Piece* above = refused ? heap_.pool_.At(hole.end()) : nullptr;
        above != nullptr && suits(*above)) {
      sites.push_back({hole, above->range, false});
    }
    if (Piece* below = heap_.pool_.At(start - 1)) {
      if (suits(*below)) sites.push_back({hole, below->range});
      continue;
    }
    const std::lock_guard guard(lane_->lock);
    const std::optional<uint64_t> own =
        isolated_ ? std::nullopt : lane_->arena.FreeBefore(start, kind_);
    if (own || lane_->arena.frontier(kind_) == start) {
      sites.push_back({hole, {start - own.value_or(0), own.value_or(0)}});
    }
  }
  std::stable_sort(sites.begin(), sites.end(),
                   [](const Site& a, const Site& b) { return a.free.size > b.free.size; });
  return sites;
}

// Maps chunks where they make the most room for this request, or gives them back.
absl::Status Heap::Request::Extend(Lock& lock, std::vector<Segment> chunks, bool refused) {
  const uint64_t total = TotalOf(chunks);
  absl::StatusOr<uintptr_t> start;
  if (const absl::Status aimed = Aim(); !aimed.ok()) {
    start = aimed;
  } else {
    const std::vector<Site> sites = Sites(refused);
    const auto site = std::find_if(sites.begin(), sites.end(),
                                   [&](const Site& one) { return total <= one.hole.size; });
    start = site != sites.end() ? site->Start(total) : heap_.OpenGround(total);
  }
  if (!start.ok()) {
    heap_.Surrender(lock, chunks);
    return start.status();
  }
  MB_RETURN_IF_ERROR(heap_.MapChunks(lock, std::move(chunks), *start, kind_));
  if (absl::Status aimed = Aim(); !aimed.ok()) {
    if (heap_.closed_) heap_.Dismiss(lock, [](const Holding&) { return true; });
    return aimed;
  }
  const std::lock_guard guard(lane_->lock);
  lane_->arena.SetFrontier(kind_, *start + total);
  return absl::OkStatus();
}

// Idle chunks that make room for the request at one of the sites, or none if there are too few.
// Those whose work has finished are preferred.
std::vector<Holding*> Heap::Request::ChunksToMove() {
  std::vector<Holding*> ready;
  std::vector<Holding*> idle;
  for (auto& [base, holding] : heap_.holdings_) {
    const std::optional<Marks::Progress> progress = heap_.PollIdle(holding);
    if (!progress || holding.unfenced) continue;
    idle.push_back(&holding);
    if (progress == Marks::Progress::kFinished) ready.push_back(&holding);
  }
  std::vector<Site> sites = Sites(/*refused=*/true);
  sites.push_back({.hole = {0, UINT64_MAX}});
  for (const std::vector<Holding*>* candidates : {&ready, &idle}) {
    for (const Site& site : sites) {
      const Bytes missing = Bytes(size_) - Bytes(site.free.size);
      if (missing.count() > site.hole.size) continue;
      std::vector<Holding*> chosen = *candidates;
      std::erase_if(chosen, [&](const Holding* chunk) {
        return chunk->base() >= site.free.address && chunk->base() < site.free.end();
      });
      chosen = Choose(std::move(chosen), missing);
      Bytes total;
      for (const Holding* chunk : chosen) total += chunk->segment.size;
      if (total < missing) break;
      if (total.count() <= site.hole.size) return chosen;
    }
  }
  return {};
}

// Tells whether it has moved chunks or waited for some, so that the search is worth repeating.
absl::StatusOr<bool> Heap::Request::MoveChunks(Lock& lock) {
  std::vector<Holding*> chosen = ChunksToMove();
  if (chosen.empty()) return false;
  while (true) {
    Marks marks;
    for (const Holding* chunk : chosen) marks.Add(heap_.pool_.IdleBehind(*chunk).value_or(Marks()));
    if (marks.Poll() == Marks::Progress::kFinished) break;
    lock.unlock();
    marks.Wait();
    lock.lock();
    // A new search would merge these chunks with newer frees, and could wait for those for ever.
    MB_RETURN_IF_ERROR(Aim());
    chosen = ChunksToMove();
    if (chosen.empty()) return true;
  }
  moved_ = true;
  ++heap_.traffic_.moves;
  std::vector<Segment> chunks = heap_.Withdraw(lock, chosen);
  if (!chunks.empty()) MB_RETURN_IF_ERROR(Extend(lock, std::move(chunks), /*refused=*/true));
  return true;
}

absl::StatusOr<Try> Heap::Request::Adopt(std::vector<Segment> granted) {
  const bool refused = std::exchange(second_look_, false);
  Lock lock(heap_.mutex_);
  heap_.reserved_.Add(TotalOf(granted));
  heap_.level_ = std::max(heap_.level_, heap_.reserved_.used);
  ++heap_.traffic_.growths;
  if (heap_.space_ != nullptr) {
    MB_RETURN_IF_ERROR(Extend(lock, std::move(granted), refused));
    return PlaceLocked(lock, refused);
  }
  const Segment& segment = granted.front();
  heap_.Hold(segment, kind_);
  Piece piece = heap_.PieceOf({reinterpret_cast<uintptr_t>(segment.base), segment.size.count()});
  const absl::Status aimed = Aim();
  if (aimed.ok()) return From(std::move(piece));
  heap_.pool_.Add(std::move(piece));
  heap_.Dismiss(lock, [&](const Holding& other) { return other.segment.base == segment.base; });
  return aimed;
}

}  // namespace mb::heap
