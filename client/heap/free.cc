// Frees that miss the warm path: on another stream, on an unattached one, or of a graph's memory.

#include <algorithm>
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
  MB_ASSIGN_OR_RETURN(const Lock lock, Enter());
  if (stream) stream = Canonical(*stream);
  MB_RETURN_IF_ERROR(FreeSlow(reinterpret_cast<uintptr_t>(block), stream));
  if (recording_ != nullptr) recording_->Freed(block, stream);
  return absl::OkStatus();
}

absl::Status Heap::FreeSlow(uintptr_t address, std::optional<stream::Stream> stream) {
  Lane* owner = lanes_.OwnerOf(address);
  if (owner == nullptr) return NotLiveError(address);
  if (!stream && !owner->lasting()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the stream of block %#x is not attached and may be gone; name the stream to free it on",
        address));
  }
  const absl::StatusOr<Target> target = Resolve(stream.value_or(owner->stream));
  if (target.ok())
    return FreeFrom(*owner, address, *target) ? absl::OkStatus() : NotLiveError(address);
  // The driver can tell nothing about the stream, so nothing can be proved about the block.
  if (const std::optional<Range> range = owner->Cut(address)) {
    TakeBirth(address);
    Quarantine(*range);
  }
  return absl::OkStatus();
}

// False if another thread has freed the block first.
bool Heap::FreeFrom(Lane& owner, uintptr_t address, const Target& target) {
  // So that no thread reuses the block without a fence; see ClaimForThisThread.
  if (target.lane != nullptr && target.lane->stream == kLegacyStream &&
      target.lane->thread != stream::ThreadNumber()) {
    target.lane->SetThread(0);
  }
  const std::shared_ptr<GraphHold> birth = TakeBirth(address);
  const bool ordinary = birth == nullptr && target.capture == nullptr && target.lane != nullptr;
  if (ordinary && target.lane == &owner && owner.fault.ok()) {
    std::unique_lock guard(owner.lock);
    Node** link = owner.arena.FindLive(address);
    if (link == nullptr) return false;
    const bool announce = owner.FreeInPlace(link);
    owner.dirty = true;
    guard.unlock();
    if (announce) Announce();
  } else {
    const std::optional<Range> range = owner.Cut(address);
    if (!range) return false;
    if (!ordinary) {
      Keep(PieceOf(*range), birth, target);
      return true;
    }
    Receive(*target.lane, *range);
  }
  if (!target.lane->attached() && !target.paused) RecordFence(*target.lane);
  return true;
}

// The block becomes an idle span of the stream that freed it. It meets its old neighbours again in
// the pool, when some stream runs short.
void Heap::Receive(Lane& lane, Range range) {
  if (!lane.fault.ok()) return Quarantine(range);
  std::unique_lock guard(lane.lock);
  lane.arena.AddSpan(range, KindOf(range.size), lane.chunked);
  lane.dirty = true;
  const bool announce = std::exchange(lane.watched, false);
  guard.unlock();
  lane.has_guests = true;
  if (announce) Announce();
}

// Frees all of a lane's blocks and moves its memory out, for good.
void Heap::Evacuate(Lane& lane) {
  lane.Cool();
  Target target{lane.stream, &lane, nullptr, /*paused=*/true};
  if (lane.attached()) target.capture = Resolve(lane.stream).value_or(target).capture;
  std::unique_lock guard(lane.lock);
  const std::vector<uintptr_t> live = lane.arena.LiveAddresses();
  guard.unlock();
  std::vector<Range> ranges;
  for (const uintptr_t address : live) {
    const Range range = *lane.Cut(address);
    const std::shared_ptr<GraphHold> birth = TakeBirth(address);
    if (birth != nullptr || target.capture != nullptr) {
      Keep(PieceOf(range), birth, target);
    } else {
      ranges.push_back(range);
    }
  }
  if (lane.capture != nullptr) AbandonCapture(lane);
  const bool fenced = CanFence(lane) && RecordFence(lane);
  ReleaseDeferred(lane, fenced);
  // The last fence of a stream that may be gone covers its free blocks unless it is dirty, and its
  // live ones never.
  const size_t uncovered = fenced ? 0 : lane.IsDirty() ? SIZE_MAX : ranges.size();
  for (const Range& range : lane.TakeFreeBlocks()) ranges.push_back(range);
  for (size_t i = 0; i < std::min(uncovered, ranges.size()); ++i) {
    for (Holding* holding : HoldingsOf(ranges[i])) holding->unfenced = true;
  }
  ToPool(lane, ranges);
}

}  // namespace mb::heap
