// How free memory leaves the lanes, for the pool or for quarantine.

#include <utility>

#include "client/heap/heap.h"

namespace mb::heap {

std::vector<Holding*> Heap::HoldingsOf(Range range) {
  std::vector<Holding*> holdings;
  for (auto at = std::prev(holdings_.upper_bound(range.address));
       at != holdings_.end() && at->first < range.end(); ++at) {
    holdings.push_back(&at->second);
  }
  return holdings;
}

Piece Heap::PieceOf(Range range, Marks marks) {
  const Holding& first = std::prev(holdings_.upper_bound(range.address))->second;
  return {range, first.kind, space_ != nullptr ? 0 : first.base(), std::move(marks)};
}

// Moves what `take` takes from the lane to the pool. One fence covers it all. Tells whether there
// was any.
bool Heap::Gather(Lane& lane, const std::function<void(Arena&, std::vector<Range>&)>& take) {
  // A free may make an attached lane dirty at any moment, so that cannot be asked beforehand.
  const bool can_fence = CanFence(lane);
  std::vector<Range> ranges;
  std::unique_lock guard(lane.lock);
  const bool dirty = lane.dirty;
  if (dirty && !can_fence) return false;
  take(lane.arena, ranges);
  guard.unlock();
  if (ranges.empty()) return false;
  if (dirty && !RecordFence(lane) && lane.fault.ok()) {
    Defer(lane, ranges);
    return false;
  }
  ToPool(lane, ranges);
  return true;
}

// The free blocks that may add up to idle segments in the pool. Among chunks, of either kind.
bool Heap::GatherIdle(Lane& lane, std::optional<Kind> kind) {
  const auto holds_a_chunk = [this](Range free) {
    const auto first = holdings_.lower_bound(free.address);
    return first != holdings_.end() && first->second.range().end() <= free.end();
  };
  return Gather(lane, [&](Arena& arena, std::vector<Range>& taken) {
    if (space_ != nullptr) return arena.TakeLoose(kSegmentUnit.count(), holds_a_chunk, taken);
    for (const Kind each : {Kind::kSmall, Kind::kLarge}) {
      if (kind.value_or(each) == each) arena.TakeIdleSpans(each, taken);
    }
  });
}

bool Heap::GatherAll(Lane& lane) { return Gather(lane, &Arena::TakeFreeBlocks); }

void Heap::ToPool(Lane& lane, const std::vector<Range>& ranges) {
  Marks marks;
  marks.Add(lane.mark);
  if (marks.Poll() == Marks::Progress::kFaulted) {
    const absl::Status why = lane.mark.fence->Passed().status();
    Fault(lane, why.ok() ? absl::InternalError("a fence could not be queried") : why);
  }
  for (const Range& range : ranges) {
    if (lane.fault.ok()) {
      pool_.Add(PieceOf(range, marks));
    } else {
      Quarantine(range);
    }
  }
}

void Heap::Quarantine(Range range) {
  quarantined_ += range.size;
  for (Holding* holding : HoldingsOf(range)) holding->tainted = true;
}

void Heap::Strand(Range range) {
  quarantined_ += range.size;
  for (Holding* holding : HoldingsOf(range)) {
    holding->stranded += Overlap(range, holding->range()).size;
    holding->unfenced = true;
  }
}

}  // namespace mb::heap
