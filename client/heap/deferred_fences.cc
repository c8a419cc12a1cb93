// A capturing stream cannot be fenced, and the driver tells nobody when a capture ends. Memory that
// needs a fence meanwhile waits in its lane's `deferred` list, and the background thread polls for
// the end of the capture.

#include <algorithm>
#include <utility>

#include "client/heap/heap.h"

namespace mb::heap {
namespace {

class CapturesEndedGate final : public stream::Gate {
 public:
  explicit CapturesEndedGate(std::function<bool()> capturing) : capturing_(std::move(capturing)) {}

  absl::StatusOr<bool> Passed() override { return !capturing_(); }
  // The caller may be the thread that has to end the capture.
  absl::Status Wait() override {
    return capturing_() ? absl::UnavailableError("a capture is still going on") : absl::OkStatus();
  }

 private:
  const std::function<bool()> capturing_;
};

}  // namespace

// For free blocks that have left the lane's arena.
void Heap::Defer(Lane& lane, const std::vector<Range>& ranges) {
  for (const Range& range : ranges) {
    graph_bytes_ += range.size;
    lane.deferred.push_back(std::make_shared<KeptPiece>(KeptPiece{PieceOf(range)}));
  }
}

// Call it when the lane has just been `fenced`, or never will be.
void Heap::ReleaseDeferred(Lane& lane, bool fenced) {
  for (const std::shared_ptr<KeptPiece>& kept : std::exchange(lane.deferred, {})) {
    kept->piece.marks.Add(lane.mark);
    kept->unfenced |= !fenced;
    LetGo(kept);
  }
}

// For when memory is short. An unattached stream can be fenced only in its next call, which may
// never come, so what waits for nothing else is left to go back with its segment.
void Heap::SettleDeferred() {
  for (const std::unique_ptr<Lane>& lane : lanes_.all()) {
    if (lane->deferred.empty()) continue;
    if (lane->lasting()) {
      FenceIfDirty(*lane);
      continue;
    }
    for (std::shared_ptr<KeptPiece>& kept : std::exchange(lane->deferred, {})) {
      if (kept.use_count() > 1) {
        lane->deferred.push_back(std::move(kept));
      } else {
        kept->unfenced = true;
        LetGo(kept);
      }
    }
  }
}

// Asks about the streams that are known to exist. The legacy stream answers for all blocking ones.
bool Heap::DriverReportsCapture() const {
  const auto captures = [this](stream::Stream stream) {
    const absl::StatusOr<stream::Capture> capture = settings_.timeline->CaptureOf(stream);
    return capture.ok() && capture->state != stream::Capture::State::kNone;
  };
  if (captures(kLegacyStream)) return true;
  // The streams of a closed heap may be gone.
  return !closed_ && std::any_of(lanes_.all().begin(), lanes_.all().end(), [&](const auto& lane) {
    return lane->attached() && captures(lane->stream);
  });
}

void Heap::ResumeAfterCaptures() {
  if (std::exchange(resume_parked_, true)) return;
  const std::shared_ptr<Heap> self = shared_from_this();
  const auto capturing = [self] {
    const std::lock_guard lock(self->mutex_);
    return self->DriverReportsCapture();
  };
  settings_.parked.Park(std::make_shared<CapturesEndedGate>(capturing),
                        {.owner = {nullptr, [self](void*) { self->Resume(); }}, .blocks = true});
}

void Heap::Resume() {
  const std::lock_guard lock(mutex_);
  resume_parked_ = false;
  if (closed_) {
    SendOff([](const Holding&) { return true; });
    return;
  }
  // A fence on the legacy stream would break a capture that began at that very moment, so that one
  // is fenced only when its memory is wanted.
  for (const std::unique_ptr<Lane>& lane : lanes_.all()) {
    if (!lane->deferred.empty() && lane->stream != kLegacyStream) FenceIfDirty(*lane);
  }
  Announce();
}

}  // namespace mb::heap
