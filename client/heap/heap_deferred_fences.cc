// The part of Heap that handles frees which cannot be fenced yet. A capturing stream cannot be
// fenced, and the driver tells nobody when a capture ends. Memory that needs a fence meanwhile
// waits in StreamCache::deferred, and the parked queue's thread polls for the end of the capture.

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

// Keeps `ranges`, which have left the cache's arena, until the cache's next fence.
void Heap::DeferUntilFenced(StreamCache& cache, const std::vector<Range>& ranges) {
  for (const Range& range : ranges) {
    graph_bytes_ += range.size;
    cache.Defer(std::make_shared<PendingFree>(PendingFree{ExtentOf(range)}));
  }
}

// Ends the wait of the cache's deferred frees. Call it when the cache has just been `fenced`, or
// never will be.
void Heap::ReleaseDeferred(StreamCache& cache, bool fenced) {
  for (const std::shared_ptr<PendingFree>& pending : std::exchange(cache.deferred, {})) {
    pending->extent.fences.Add(cache.LastFence());
    pending->unfenced |= !fenced;
    DropPendingFree(pending);
  }
}

// For when memory is short: fences the streams that have deferred frees. An unattached stream can
// be fenced only in its next call, which may never come. So its deferred frees, unless a graph
// holds them too, are quarantined until their segment goes back.
void Heap::ForceDeferredFrees() {
  for (const std::unique_ptr<StreamCache>& cache : caches_.all()) {
    if (cache->deferred.empty()) continue;
    if (cache->stream_is_alive()) {
      FenceIfDirty(*cache);
      continue;
    }
    for (std::shared_ptr<PendingFree>& pending : std::exchange(cache->deferred, {})) {
      if (pending.use_count() > 1) {
        cache->deferred.push_back(std::move(pending));
      } else {
        pending->unfenced = true;
        DropPendingFree(pending);
      }
    }
  }
}

// Asks about the streams that are known to exist. The legacy stream answers for all blocking ones.
bool Heap::DriverReportsCapture() const {
  const auto captures = [this](stream::Stream stream) {
    const absl::StatusOr<stream::Capture> capture = settings_.stream_backend->CaptureOf(stream);
    return capture.ok() && capture->state != stream::Capture::State::kNone;
  };
  if (captures(kLegacyStream)) return true;
  // The streams of a closed heap may be gone.
  return !closed_ &&
         std::any_of(caches_.all().begin(), caches_.all().end(), [&](const auto& cache) {
           return cache->attached() && captures(cache->stream);
         });
}

// Has the parked queue call OnCapturesEnded once the driver reports no capture.
void Heap::WatchForCaptureEnd() {
  if (std::exchange(watching_capture_end_, true)) return;
  const std::shared_ptr<Heap> self = shared_from_this();
  const auto capturing = [self] {
    const std::lock_guard lock(self->mutex_);
    return self->DriverReportsCapture();
  };
  settings_.parked.Park(
      std::make_shared<CapturesEndedGate>(capturing),
      {.owner = {nullptr, [self](void*) { self->OnCapturesEnded(); }}, .blocks = true});
}

void Heap::OnCapturesEnded() {
  const std::lock_guard lock(mutex_);
  watching_capture_end_ = false;
  if (closed_) {
    ScheduleRelease([](const MappedSegment&) { return true; });
    return;
  }
  // A fence on the legacy stream would break a capture that began at that very moment, so that one
  // is fenced only when its memory is wanted.
  for (const std::unique_ptr<StreamCache>& cache : caches_.all()) {
    if (!cache->deferred.empty() && cache->stream != kLegacyStream) FenceIfDirty(*cache);
  }
  NotifyIdle();
}

}  // namespace mb::heap
