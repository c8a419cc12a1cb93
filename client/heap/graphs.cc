// Memory that captured graphs use. A replay writes to the addresses that were captured, so those
// stay out of everyone's reach until the driver says that the graph is gone.

#include <algorithm>
#include <utility>

#include "client/heap/heap.h"
#include "common/base/status_macros.h"

namespace mb::heap {

using CaptureState = stream::Capture::State;

absl::Status Heap::BeginCapture(Lane& lane) {
  if (lane.capture != nullptr) {
    return absl::FailedPreconditionError("the stream's capture has begun already; end it first");
  }
  // With this fence, the lane's free blocks can serve the capture and other streams meanwhile.
  lane.Cool();
  FenceIfDirty(lane);
  lane.capture = std::make_shared<GraphHold>();
  return absl::OkStatus();
}

absl::Status Heap::EndCapture(Lane& lane, stream::Graph graph) {
  if (lane.capture == nullptr) {
    return absl::FailedPreconditionError("no capture has begun on the stream; begin one first");
  }
  const absl::StatusOr<stream::Capture> now = settings_.timeline->CaptureOf(lane.stream);
  if (now.ok() && now->state != CaptureState::kNone) {
    return absl::FailedPreconditionError(
        "the stream is still capturing; call cudaStreamEndCapture first");
  }
  const std::shared_ptr<GraphHold> hold = std::exchange(lane.capture, nullptr);
  hold->unsettled = !RecordFence(lane);
  hold->settled.Add(lane.mark);
  lane.Refresh();
  if (graph != nullptr) return Entrust(hold, graph);
  ReleaseGraph(*hold);
  return absl::OkStatus();
}

// The lane loses its last member before anyone has named the graph.
void Heap::AbandonCapture(Lane& lane) {
  const std::shared_ptr<GraphHold> hold = std::exchange(lane.capture, nullptr);
  hold->unsettled = true;
  const absl::StatusOr<stream::Capture> now = settings_.timeline->CaptureOf(lane.stream);
  if (now.ok() && now->state == CaptureState::kActive) {
    hold->abandoned = true;
    ++abandoned_captures_;
    Entrust(hold, now->graph).IgnoreError();
  } else if (hold->used) {
    lost_holds_.push_back(hold);
    settings_.parked.Leak(ClaimOf(hold),
                          "a stream was detached between BeginCapture and EndCapture");
  }
}

std::shared_ptr<GraphHold> Heap::HoldFor(const stream::Capture& capture) {
  if (const auto known = captures_.find(capture.id); known != captures_.end()) return known->second;
  auto hold = std::make_shared<GraphHold>();
  captures_[capture.id] = hold;
  Entrust(hold, capture.graph).IgnoreError();
  return hold;
}

// If the driver refuses, the claim is leaked and counted, and the memory is held for good.
absl::Status Heap::Entrust(const std::shared_ptr<GraphHold>& hold, stream::Graph graph) {
  absl::Status status = settings_.parked.GiveToGraph(*settings_.timeline, graph, ClaimOf(hold));
  if (!status.ok()) lost_holds_.push_back(hold);
  return status;
}

// So that a closed heap counts the segments that it can never give back.
void Heap::TaintLostHolds() {
  const auto taint = [this](const Piece& piece) {
    for (Holding* holding : HoldingsOf(piece.range)) holding->tainted = true;
    return false;
  };
  for (const std::shared_ptr<GraphHold>& hold : lost_holds_) {
    for (const std::shared_ptr<KeptPiece>& kept : hold->kept) taint(kept->piece);
    for (auto& [stream, pool] : hold->reusable) pool.TakeIf(taint);
  }
}

stream::Payload Heap::ClaimOf(std::shared_ptr<GraphHold> hold) {
  const auto release = [self = shared_from_this(), hold = std::move(hold)](void*) {
    const std::lock_guard lock(self->mutex_);
    self->ReleaseGraph(*hold);
  };
  return {.owner = {nullptr, release}};
}

void Heap::ReleaseGraph(GraphHold& hold) {
  hold.released = true;
  if (hold.abandoned) --abandoned_captures_;
  std::erase_if(captures_, [&](const auto& entry) { return entry.second.get() == &hold; });
  for (auto& [stream, pool] : hold.reusable) {
    for (Piece& piece : pool.TakeIf([](Piece&) { return true; })) {
      hold.kept.push_back(std::make_shared<KeptPiece>(KeptPiece{std::move(piece)}));
    }
  }
  for (const std::shared_ptr<KeptPiece>& kept : std::exchange(hold.kept, {})) {
    kept->piece.marks.Add(hold.settled);
    kept->unfenced |= hold.unsettled;
    LetGo(kept);
  }
  if (closed_) SendOff([](const Holding&) { return true; });
  Announce();
}

// The graph, if it still exists, in whose capture the block was allocated.
std::shared_ptr<GraphHold> Heap::TakeBirth(uintptr_t address) {
  const auto birth = births_.extract(address);
  return birth.empty() || birth.mapped()->released ? nullptr : birth.mapped();
}

// An unattached stream tells nobody when its capture ends, so a detected capture counts until its
// graph is gone.
bool Heap::MayBeCapturing() {
  if (!captures_.empty() || abandoned_captures_ > 0 ||
      std::any_of(lanes_.all().begin(), lanes_.all().end(),
                  [](const auto& lane) { return lane->capture != nullptr; })) {
    return true;
  }
  if (!DriverReportsCapture()) return false;
  ResumeAfterCaptures();
  return true;
}

// Takes a block that was allocated in the capture `birth`, or is being freed in a capture, or both.
void Heap::Keep(Piece piece, const std::shared_ptr<GraphHold>& birth, const Target& target) {
  graph_bytes_ += piece.range.size;
  if (birth != nullptr && birth == target.capture) {
    return birth->ReusableOn(target.stream).Add(std::move(piece));
  }

  // A block from before the capture is one of the graph's inputs, so even the graph may not reuse
  // it.
  auto kept = std::make_shared<KeptPiece>(KeptPiece{std::move(piece)});
  for (GraphHold* hold : {birth.get(), target.capture.get()}) {
    if (hold == nullptr) continue;
    hold->kept.push_back(kept);
    hold->used = true;
  }
  // The block also waits for the work that its stream has outside the capture. A capturing stream
  // cannot be identified. If its handle leads to a destroyed stream's lane, that lane is never
  // fenced again, so the guess is safe.
  Lane* lane = target.lane != nullptr ? target.lane : lanes_.LatestWithHandle(target.stream);
  if (lane == nullptr || !lane->fault.ok()) {
    kept->unfenced = true;
    return LetGo(kept);
  }
  lane->deferred.push_back(std::move(kept));
  if (!target.paused) {
    RecordFence(*lane);
  } else if (lane->attached() && lane->capture == nullptr && !closed_) {
    ResumeAfterCaptures();
  }
}

// The caller is about to drop its reference to `kept`. If that is the last, the memory is free.
void Heap::LetGo(const std::shared_ptr<KeptPiece>& kept) {
  if (kept.use_count() > 1) return;
  graph_bytes_ -= kept->piece.range.size;
  if (kept->unfenced) {
    Strand(kept->piece.range);
  } else {
    pool_.Add(std::move(kept->piece));
  }
}

}  // namespace mb::heap
