// The part of Heap::SlowAllocation that makes a large block of several free blocks of its stream,
// where the heap would otherwise grow although it has the bytes.

#include <algorithm>
#include <utility>

#include "client/heap/slow_allocation.h"
#include "client/heap/stitching/stitch_plan.h"

namespace mb::heap {
namespace {

// The heap may hold this fraction more than its highest live bytes before it stitches.
constexpr uint64_t kSlackDivisor = 50;
// A new alias must save this fraction of the heap, and this much.
constexpr uint64_t kLeastSavingDivisor = 200;
constexpr Bytes kLeastSaving = MiB(8);
// Mapping a chunk takes about 35 us. Once a heap has mapped this many for aliases that never served
// again, it grows instead. At a cap it would have to move chunks, which costs more.
constexpr size_t kMostSingleUseChunks = 4096;
constexpr size_t kMostSingleUseChunksAtCap = 16384;
// Each may take one of the 65,530 mappings that Linux allows a process.
constexpr size_t kMostChunksOfProcess = 16384;

}  // namespace

bool Heap::SlowAllocation::MayStitch() const {
  return heap_.chunk_space_ != nullptr && kind_ == BlockKind::kLarge && size_ <= kMaxBlock &&
         !isolated_;
}

bool Heap::SlowAllocation::StitchInKnownAlias() {
  if (!MayStitch() || heap_.aliases_.empty()) return false;
  const std::lock_guard guard(cache_->lock);
  std::vector<Range> free = cache_->arena.LargeFreeBlocks();
  if (const std::optional<Range> top = cache_->arena.Top(kind_)) free.push_back(*top);
  std::ranges::sort(free, {}, &Range::address);
  const std::optional<StitchedBlock> found = heap_.aliases_.Find(size_, free);
  if (!found || !CarvePieces(found->pieces)) return false;
  Publish(*found);
  return true;
}

// Makes an alias for the block if that is worth its cost, and returns whether it has. If the heap
// must grow for that, it sets `stitch_lack_` instead.
bool Heap::SlowAllocation::StitchInNewAlias(bool refused) {
  stitch_lack_.reset();
  if (!MayStitch() ||
      heap_.aliases_.single_use_chunks() >=
          (refused ? kMostSingleUseChunksAtCap : kMostSingleUseChunks) ||
      AliasTable::ChunksOfProcess() >= kMostChunksOfProcess) {
    return false;
  }
  const PoolUsage usage = heap_.SampleUsage();
  const uint64_t held = heap_.reserved_.used;
  const uint64_t peak = std::max(usage.used_high.count(), usage.used_current.count() + size_);
  const auto chunk_at = [this](uintptr_t address) { return heap_.SegmentAt(address).range(); };

  std::unique_lock guard(cache_->lock);
  const std::optional<Range> top = cache_->arena.Top(kind_);
  const uint64_t missing = (Bytes(size_) - Bytes(top.value_or(Range()).size)).count();
  if (!refused && held + missing <= peak + peak / kSlackDivisor) return false;
  const std::optional<StitchPlan> plan =
      PlanStitch(size_, cache_->arena.LargeFreeBlocks(), top, chunk_at);
  if (!plan) return false;
  const uint64_t least_saving = std::max(held / kLeastSavingDivisor, kLeastSaving.count());
  if (refused ? plan->lack != 0 : plan->lack + least_saving > missing) return false;
  if (plan->lack != 0) {
    stitch_lack_ = Bytes(plan->lack);
    return false;
  }
  if (!CarvePieces(plan->pieces)) return false;
  guard.unlock();

  const std::vector<Range> runs = ChunkRunsOf(plan->pieces, chunk_at);
  if (const std::optional<uintptr_t> base = heap_.MapAlias(runs)) {
    Publish({*base + (plan->pieces.front().address - runs.front().address), plan->pieces});
    return true;
  }
  guard.lock();
  for (const Range& piece : plan->pieces) {
    cache_->FreeInPlace(cache_->arena.FindLive(piece.address));
  }
  return false;
}

// Makes each piece a live block. It needs the cache's lock. False if the member has no room.
bool Heap::SlowAllocation::CarvePieces(std::span<const Range> pieces) {
  if (!counted_member_->Admits(size_)) return false;
  for (const Range& piece : pieces) {
    cache_->CountAllocation(cache_->arena.CarveLarge(piece), *counted_member_,
                            /*needs_slow_free=*/true);
  }
  return true;
}

void Heap::SlowAllocation::Publish(const StitchedBlock& block) {
  heap_.stitched_blocks_[block.address] = block.pieces;
  block_ = reinterpret_cast<void*>(block.address);
}

}  // namespace mb::heap
