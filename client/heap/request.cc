// Allocations that miss the warm path: how the pool and other streams serve them.

#include "client/heap/request.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/heap/recording.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"

namespace mb::heap {
namespace {

// A stream that has missed this often after losing idle memory to others keeps it from then on,
// unless growth is refused. Otherwise busy streams would take turns with one segment for ever.
constexpr int kComebacksToSettle = 2;

// Bounds the fence queries of one search, while growing is still an alternative.
constexpr int kMostPolls = 32;

// Holds the blocks that unattached streams allocate while they capture and cannot be identified.
constexpr uint64_t kCaptureLaneId = (uint64_t{1} << 63) + 1;

}  // namespace

Heap::Request::Request(Heap& heap, uint64_t bytes, stream::Stream stream, Account* account)
    : heap_(heap),
      bytes_(bytes),
      size_(RoundUp(bytes_, Bytes(kGranule)).count()),
      kind_(KindOf(size_)),
      stream_(stream),
      account_(account) {}

absl::StatusOr<Try> Heap::Request::Place(bool refused) {
  second_look_ = refused;
  MB_ASSIGN_OR_RETURN(Lock lock, heap_.Enter());
  if (AimAtWarmLane()) {
    if (std::optional<Try> outcome = FromLane()) return *outcome;
  }
  return PlaceLocked(lock, refused);
}

absl::StatusOr<Try> Heap::Request::PlaceLocked(Lock& lock, bool refused) {
  while (true) {
    MB_RETURN_IF_ERROR(Aim());
    if (std::optional<Try> outcome = FromLane()) return *outcome;
    if (size_ > kMaxBlock) return AskForGrowth(lock, refused);
    if (std::exchange(lane_->robbed, false)) ++lane_->comebacks;
    if (Regain()) {
      if (std::optional<Try> outcome = FromLane()) return *outcome;
    }
    if (std::optional<Piece> piece = Search(refused)) {
      if (lane_->fault.ok()) {
        if (OrderAfter(*piece, lock)) return From(*std::move(piece));
        continue;
      }
      heap_.pool_.Add(*std::move(piece));
    }
    MB_RETURN_IF_ERROR(CheckFault());
    if (refused && heap_.space_ != nullptr) {
      MB_ASSIGN_OR_RETURN(const bool moved, MoveChunks(lock));
      if (moved) continue;
    }
    return AskForGrowth(lock, refused);
  }
}

bool Heap::Request::HasFallback() const {
  const std::lock_guard lock(heap_.mutex_);
  return HasRoomAnywhere();
}

// As Aim, with no more driver calls than the warm path makes. The lane may still serve the request
// by merging its cached blocks.
bool Heap::Request::AimAtWarmLane() {
  Lane* lane = heap_.lanes_.Attached(stream_);
  if (lane == nullptr) return false;
  const std::lock_guard guard(lane->lock);
  if (!lane->warm || !lane->IsOrdinaryCall()) return false;
  lane_ = lane;
  payer_ = account_ != nullptr ? account_ : lane->oldest;
  isolated_ = false;
  return true;
}

// Finds the lane and the account. They hold only until the heap's lock is let go.
absl::Status Heap::Request::Aim() {
  if (heap_.closed_) return absl::FailedPreconditionError("the heap has been destroyed");
  MB_ASSIGN_OR_RETURN(target_, heap_.Resolve(stream_));
  if (target_.failed) {
    return absl::FailedPreconditionError("the stream's capture has failed; end it first");
  }
  lane_ = target_.lane != nullptr ? target_.lane
                                  : &heap_.lanes_.Open(kCaptureLaneId, CU_STREAM_PER_THREAD);
  if (lane_->attached() && !lane_->checks_captures && target_.capture != lane_->capture) {
    return absl::FailedPreconditionError(
        "the stream is capturing, and its members skip the capture check; call BeginCapture on one "
        "first, or attach it without that option");
  }
  isolated_ = target_.capture != nullptr || !heap_.ClaimForThisThread(*lane_);
  target_.paused |= isolated_;
  payer_ = account_ != nullptr ? account_ : lane_->oldest;
  if (payer_ == nullptr) payer_ = &heap_.unlimited_;
  return CheckFault();
}

absl::Status Heap::Request::CheckFault() const {
  if (lane_->fault.ok()) return absl::OkStatus();
  return absl::InternalError(absl::StrFormat(
      "stream %p has faulted, and its memory is quarantined: %s", stream_, lane_->fault.message()));
}

std::optional<Try> Heap::Request::FromLane() {
  std::unique_lock guard(lane_->lock);
  if (!payer_->Admits(size_)) return Refuse(guard);
  if (isolated_ || size_ > kMaxBlock) return std::nullopt;
  lane_->arena.FreeCached();
  lane_->arena.Reserve();
  Node* from = lane_->arena.Find(size_);
  if (from == nullptr) return std::nullopt;
  block_ = lane_->Commit(from, size_, *payer_, payer_->lane == nullptr);
  return Placed{};
}

// Has the lane take the pool's pieces that touch its spans and need no wait, such as new chunks, so
// that its free blocks can merge with them. Tells whether there were any.
bool Heap::Request::Regain() {
  if (heap_.space_ == nullptr || isolated_) return false;
  const std::vector<Piece> pieces = heap_.pool_.TakeIf([&](Piece& piece) {
    std::unique_lock guard(lane_->lock);
    if (!lane_->arena.Touches(piece.range, piece.kind)) return false;
    guard.unlock();
    return piece.marks.Poll(OwnId()) == Marks::Progress::kFinished;
  });
  for (const Piece& piece : pieces) {
    heap_.lanes_.NoteOwner(piece.range, *lane_);
    const std::lock_guard guard(lane_->lock);
    lane_->arena.AddSpan(piece.range, piece.kind, /*join=*/true);
    lane_->dirty |= !piece.marks.all().empty();
  }
  if (!lane_->lasting() && lane_->IsDirty()) heap_.RecordFence(*lane_);
  return !pieces.empty();
}

// Tries each place in the order of its cost. A graph may be launched on any stream, so a capture
// cannot rely on the order of its own, and gets at its lane's free blocks through the pool.
std::optional<Piece> Heap::Request::Search(bool refused) {
  if (target_.capture != nullptr) {
    Pool& reusable = target_.capture->ReusableOn(stream_);
    if (std::optional<Piece> piece = TakeFrom(reusable)) {
      reusable.KeepRest(*piece, size_);
      heap_.graph_bytes_ -= size_;
      reused_ = true;
      return piece;
    }
  }
  if (std::optional<Piece> piece = TakeReady()) return piece;
  if (isolated_ ? heap_.GatherAll(*lane_)
                : heap_.space_ == nullptr && heap_.GatherIdle(*lane_, kind_)) {
    if (std::optional<Piece> piece = TakeReady()) return piece;
  }
  for (const std::unique_ptr<Lane>& other : heap_.lanes_.all()) {
    if (other.get() == lane_ || !Rob(*other)) continue;
    if (std::optional<Piece> piece = TakeReady()) return piece;
  }
  return refused ? TakeAnything() : std::nullopt;
}

// Moves idle memory of another stream to the pool. Chunks need not be whole to be of use, so of
// those it takes no more than a step of growth would bring.
bool Heap::Request::Rob(Lane& other) {
  if (other.comebacks >= kComebacksToSettle && !other.has_guests) return false;
  bool taken = false;
  if (heap_.space_ == nullptr || other.has_guests) {
    taken = heap_.GatherIdle(other, kind_);
  } else if (std::unique_lock guard(other.lock); other.arena.HasRoom(kind_, size_)) {
    guard.unlock();
    const uint64_t most = RoundUp(Bytes(size_), ChunkSize()).count();
    taken = heap_.Gather(other, [&](Arena& arena, std::vector<Range>& ranges) {
      arena.TakeFit(size_, most, ranges);
    });
  }
  if (!taken) return false;
  other.robbed = true;
  other.has_guests = false;
  return true;
}

std::optional<uint64_t> Heap::Request::OwnId() const {
  return isolated_ ? std::nullopt : std::optional(lane_->mark.stream_id);
}

// A piece that would not make this stream wait for another.
std::optional<Piece> Heap::Request::TakeReady() {
  int polls = 0;
  return heap_.pool_.Take(kind_, size_, [&](Piece& piece) {
    return piece.marks.all().empty() ||
           (++polls <= kMostPolls && piece.marks.Poll(OwnId()) != Marks::Progress::kRunning);
  });
}

// Whatever its fences, and of the other kind if need be.
std::optional<Piece> Heap::Request::TakeFrom(Pool& pool) const {
  const auto any = [](Piece&) { return true; };
  std::optional<Piece> piece = pool.Take(kind_, size_, any);
  return piece ? piece : pool.Take(kind_ == Kind::kSmall ? Kind::kLarge : Kind::kSmall, size_, any);
}

std::optional<Piece> Heap::Request::TakeAnything() {
  heap_.SettleDeferred();
  for (const std::unique_ptr<Lane>& lane : heap_.lanes_.all()) heap_.GatherAll(*lane);
  std::optional<Piece> piece = TakeReady();
  if (!piece) piece = heap_.pool_.Take(kind_, size_, [](Piece&) { return true; });
  // A small block among large ones would pin its chunk once they have gone.
  const bool would_move = kind_ == Kind::kSmall && heap_.space_ != nullptr && !moved_;
  if (!piece && (!would_move || ChunksToMove().empty())) piece = TakeFrom(heap_.pool_);
  if (!piece) return piece;
  if (Holding& first = *heap_.HoldingsOf(piece->range).front();
      heap_.space_ == nullptr && piece->range.size == first.size()) {
    piece->kind = first.kind = kind_;
  }
  // The other streams have just lost all their free blocks, and will be back for some.
  const Bytes half = RoundDown(Bytes(piece->range.size / 2), Bytes(kGranule));
  heap_.pool_.KeepRest(*piece, std::max(size_, half.count()));
  return piece;
}

// Makes the stream's later work follow the piece's fences. If that fails, or has to be done by
// waiting here, the piece is no longer the caller's and the search starts again.
bool Heap::Request::OrderAfter(Piece& piece, Lock& lock) {
  const Marks::Progress progress = piece.marks.Poll(OwnId());
  if (progress == Marks::Progress::kFinished) return true;
  if (progress == Marks::Progress::kFaulted) {
    heap_.Quarantine(piece.range);
    return false;
  }
  const Marks marks = piece.marks;
  if (!target_.paused && std::all_of(marks.all().begin(), marks.all().end(), [&](const Mark& mark) {
        return mark.fence->HoldBack(stream_).ok();
      })) {
    return true;
  }
  heap_.pool_.Add(std::move(piece));
  lock.unlock();
  marks.Wait();
  lock.lock();
  return false;
}

// An isolated request takes only what it needs, and keeps it apart from the lane's free blocks. In
// a capture, all that it takes passes to the graph.
Try Heap::Request::From(Piece piece) {
  const bool capturing = target_.capture != nullptr;
  const bool unfinished = !piece.marks.all().empty();
  heap_.HoldingsOf({piece.range.address, 1}).front()->leaving = false;
  if (isolated_) heap_.pool_.KeepRest(piece, size_);
  std::unique_lock guard(lane_->lock);
  if (!payer_->Admits(size_)) {
    Try refusal = Refuse(guard);
    if (std::exchange(reused_, false)) {
      heap_.Keep(std::move(piece), target_.capture, target_);
    } else {
      heap_.pool_.Add(std::move(piece));
    }
    return refusal;
  }
  Node* span = lane_->arena.AddSpan(piece.range, kind_, lane_->chunked && !isolated_);
  block_ = lane_->Commit(span, size_, *payer_, capturing || payer_->lane == nullptr);
  lane_->dirty |= unfinished;
  guard.unlock();
  heap_.lanes_.NoteOwner(piece.range, *lane_);
  if (capturing) {
    heap_.births_[piece.range.address] = target_.capture;
    target_.capture->used = true;
  }
  if (unfinished && !lane_->lasting()) heap_.RecordFence(*lane_);
  heap_.Usage();  // Samples the peak.
  return Placed{};
}

Try Heap::Request::Refuse(std::unique_lock<BiasedLock>& guard) {
  const Bytes used(payer_->meter.used);
  const Bytes max(payer_->max);
  guard.unlock();
  if (!second_look_) ++payer_->refusals;
  const Bytes shortfall = Bytes(size_) - (max - used);
  const char* noun = heap_.settings_.kind == DomainKind::kCache ? "scope" : "member";
  const std::string name = payer_->name.empty() ? "" : absl::StrCat(" (", Quote(payer_->name), ")");
  return LimitRefusal{
      payer_->id,
      bytes_,
      max,
      shortfall,
      heap_.Usage(),
      absl::StrFormat("%s %d%s asked for %s with %s of its max of %s in use, and is short by %s; "
                      "free some of its blocks or give it a higher max",
                      noun, payer_->id, name, FormatBytes(bytes_), FormatBytes(used),
                      FormatBytes(max), FormatBytes(shortfall))};
}

bool Heap::Request::HasRoomAnywhere() const {
  if (size_ > kMaxBlock) return false;
  const auto& lanes = heap_.lanes_.all();
  return heap_.pool_.HasRoom(size_) ||
         std::any_of(lanes.begin(), lanes.end(), [&](const auto& lane) {
           std::unique_lock guard(lane->lock);
           if (!lane->arena.HasRoom(size_)) return false;
           if (!lane->dirty || (lane.get() == lane_ && !isolated_)) return true;
           guard.unlock();
           return heap_.CanFence(*lane);
         });
}

absl::StatusOr<void*> Heap::Allocate(uint64_t bytes, stream::Stream stream, Duration wait) {
  if (void* block = TryAllocate(bytes, stream)) return block;
  return AllocateSlow(bytes, Canonical(stream), nullptr, wait);
}

absl::StatusOr<void*> Heap::AllocateSlow(uint64_t bytes, stream::Stream stream, Account* account,
                                         Duration wait) {
  if (bytes == 0 || origin_.inherited()) {
    MB_RETURN_IF_ERROR(Enter().status());
    return nullptr;
  }
  Request request(*this, bytes, stream, account);
  MB_RETURN_IF_ERROR(settings_.source->Serve(request, wait));
  const std::lock_guard lock(mutex_);
  if (recording_ != nullptr) recording_->Allocated(request.block(), bytes, stream);
  return request.block();
}

}  // namespace mb::heap
