// The part of Heap that tracks streams and their fences, attaches members, and makes reports.
// README.md lists the other parts.

#include "client/heap/heap.h"

#include <algorithm>
#include <utility>

#include "client/heap/recording.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

using CaptureState = stream::Capture::State;

}  // namespace

Heap::Heap(HeapSettings settings)
    : settings_(std::move(settings)),
      chunk_space_(settings_.source->chunk_space()),
      caches_(chunk_space_ != nullptr) {
  BiasedLock::CanBias();  // So that no allocation pays for finding out.
}

absl::StatusOr<Heap::Lock> Heap::LockIfUsable() const {
  if (fork_detector_.inherited()) return stream::InheritedError();
  Lock lock(mutex_);
  if (closed_) return absl::FailedPreconditionError("the heap has been destroyed; make a new one");
  return lock;
}

// Finds or makes the cache of `stream`, which must not be capturing.
absl::StatusOr<StreamCache*> Heap::OpenCache(stream::Stream stream) {
  uint64_t id = kLegacyId;
  if (stream != kLegacyStream) {
    MB_ASSIGN_OR_RETURN(id, settings_.stream_backend->StreamId(stream));
  }
  StreamCache& cache = caches_.Open(id, stream);
  const std::lock_guard guard(cache.lock);
  cache.notify_on_idle |= idle_callback_ != nullptr;
  cache.stream_backend = settings_.stream_backend.get();
  if (stream == CU_STREAM_PER_THREAD) cache.thread = stream::ThreadNumber();
  return &cache;
}

// Finds the cache of `stream`, and whether the stream is capturing. If it is not, this also records
// the fence that the cache's deferred frees are waiting for.
absl::StatusOr<Heap::ResolvedStream> Heap::ResolveStream(stream::Stream stream) {
  ResolvedStream resolved{.stream = stream, .cache = caches_.Attached(stream)};
  if (resolved.cache != nullptr && resolved.cache->capture != nullptr) {
    return ResolvedStream{stream, resolved.cache, resolved.cache->capture,
                          /*fence_forbidden=*/true};
  }
  // MayBeCapturing is cheap, but for the legacy stream it would answer about whichever context is
  // current.
  if (resolved.cache != nullptr && stream != kLegacyStream && resolved.cache->deferred.empty() &&
      !settings_.stream_backend->MayBeCapturing(stream)) {
    return resolved;
  }
  const absl::StatusOr<stream::Capture> capture = settings_.stream_backend->CaptureOf(stream);
  if (!capture.ok()) {
    if (resolved.cache == nullptr) return capture.status();
    MarkFaulted(*resolved.cache, capture.status());
    return resolved;
  }
  resolved.fence_forbidden = capture->state != CaptureState::kNone;
  resolved.capture_failed = capture->state == CaptureState::kInvalidated;
  if (capture->state == CaptureState::kActive) {
    resolved.capture = GraphMemoryFor(*capture);
  } else if (resolved.cache == nullptr && !resolved.capture_failed) {
    MB_ASSIGN_OR_RETURN(resolved.cache, OpenCache(stream));
  }
  if (capture->state == CaptureState::kImplicit) {
    // To a caller that was built with per-thread default streams, null is its thread's own stream.
    const absl::StatusOr<stream::Capture> own =
        settings_.stream_backend->CaptureOf(CU_STREAM_PER_THREAD);
    if (own.ok() && own->state == CaptureState::kActive) {
      resolved.stream = CU_STREAM_PER_THREAD;
      resolved.capture = GraphMemoryFor(*own);
    }
  }
  if (!resolved.fence_forbidden && !resolved.cache->deferred.empty()) RecordFence(*resolved.cache);
  if (!resolved.fence_forbidden && !resolved.cache->attached()) {
    resolved.cache->SetWarmUnattached(recording_ == nullptr && resolved.cache->fault.ok() &&
                                      resolved.cache->deferred.empty());
  }
  return resolved;
}

// Whether a fence can be recorded on the cache's stream now, from any thread.
bool Heap::CanFence(StreamCache& cache) {
  if (!cache.stream_is_alive() || cache.capture != nullptr || !cache.fault.ok()) return false;
  const absl::StatusOr<stream::Capture> capture = settings_.stream_backend->CaptureOf(cache.stream);
  if (!capture.ok()) {
    MarkFaulted(cache, capture.status());
    return false;
  }
  if (capture->state == CaptureState::kNone) return true;
  if (idle_callback_ != nullptr || !cache.deferred.empty()) WatchForCaptureEnd();
  return false;
}

// Records a fence that covers all of the cache's frees so far. False if the stream has faulted, or
// has begun a capture since it was last asked. Any thread may fence an attached stream, so that can
// happen at any moment.
bool Heap::RecordFence(StreamCache& cache) {
  if (!cache.fault.ok()) return false;
  // A free that comes between this and the fence is covered too, and only makes the cache dirty
  // again.
  cache.SetDirty(false);
  // Keeps a free from recording the old fence again, behind the new one that replaces it.
  const StreamFence replaced = cache.LastFence();
  stream::StreamBackend& stream_backend = *settings_.stream_backend;
  absl::StatusOr<std::shared_ptr<stream::Fence>> fence =
      cache.attached() ? stream_backend.RecordUnlessCaptured(cache.stream)
                       : stream_backend.Record(cache.stream);
  if (!fence.ok()) {
    MarkFaulted(cache, fence.status());
    return false;
  }
  if (*fence == nullptr) {
    cache.SetDirty(true);
    WatchForCaptureEnd();
    return false;
  }
  std::unique_lock guard(cache.lock);
  cache.last_fence = {replaced.stream_id, ++last_fence_sequence_, *std::move(fence)};
  guard.unlock();
  ReleaseDeferred(cache, /*fenced=*/true);
  return true;
}

void Heap::FenceIfDirty(StreamCache& cache) {
  if ((cache.IsDirty() || !cache.deferred.empty()) && CanFence(cache)) RecordFence(cache);
}

// Tells whether the calling thread may reuse the cache's free blocks at once. Code that was built
// with per-thread default streams passes null for its thread's own stream, and the heap cannot tell
// it from code that means the legacy stream. So blocks pass between threads there only behind a
// fence. A fence on the legacy stream follows the earlier work of every thread's own stream, and
// precedes the later work, so nobody has to wait for it.
bool Heap::ClaimForThisThread(StreamCache& cache) {
  if (cache.stream != kLegacyStream || cache.thread == stream::ThreadNumber()) return true;
  cache.SetThread(0);
  FenceIfDirty(cache);
  if (cache.IsDirty()) return false;
  cache.SetThread(stream::ThreadNumber());
  return true;
}

// The stream's work can no longer be proved finished, so its free memory is never reused.
void Heap::MarkFaulted(StreamCache& cache, const absl::Status& why) {
  cache.fault.Update(why);
  cache.UpdateWarmPath();
  for (const Range& range : cache.TakeFreeBlocks()) Quarantine(range);
  ReleaseDeferred(cache, /*fenced=*/false);
}

absl::Status Heap::Attach(const std::shared_ptr<MemberState>& member,
                          std::optional<stream::Stream> stream) {
  if (stream && *stream != CU_STREAM_PER_THREAD) {
    StreamCache* cache = caches_.Attached(*stream);
    if (cache == nullptr) {
      MB_ASSIGN_OR_RETURN(const stream::Capture capture,
                          settings_.stream_backend->CaptureOf(*stream));
      if (capture.state == CaptureState::kActive || capture.state == CaptureState::kInvalidated) {
        return absl::FailedPreconditionError("the stream is capturing; attach it before that");
      }
      MB_ASSIGN_OR_RETURN(cache, OpenCache(*stream));
    }
    member->cache = cache;
    cache->members.push_back(member.get());
    cache->tracing = recording_ != nullptr;
    cache->UpdateWarmPath();
    if (cache->members.size() == 1) caches_.NoteAttachment(*cache);
  }
  std::erase_if(members_, [](const std::shared_ptr<MemberState>& old) {
    return old->detached && ReportFor(*old).used.zero();
  });
  members_.push_back(member);
  return absl::OkStatus();
}

void Heap::Detach(MemberState& member) {
  member.detached = true;
  if (member.cache == nullptr) return;
  StreamCache& cache = *member.cache;
  if (cache.members.size() > 1) {
    std::erase(cache.members, &member);
    return cache.UpdateWarmPath();
  }
  // This is the last moment at which the stream is known to exist.
  cache.DisableWarmPath();
  if (cache.capture != nullptr) AbandonCapture(cache);
  FenceIfDirty(cache);
  if (cache.IsDirty() && cache.stream != kLegacyStream) {
    // A capture forbids the fence. ResolveStream notes that capture, so that the heap still knows
    // of it once the stream is detached.
    ResolveStream(cache.stream).IgnoreError();
    DeferUntilFenced(cache, cache.TakeFreeBlocks());
  }
  cache.members.clear();
  cache.misses_after_steal = 0;
  cache.UpdateWarmPath();
  caches_.NoteAttachment(cache);
  NotifyIdle();
}

absl::Status Heap::StartRecording(const std::string& path, trace::IfTaken if_taken) {
  MB_ASSIGN_OR_RETURN(const Lock lock, LockIfUsable());
  if (recording_ != nullptr) {
    return absl::FailedPreconditionError("the heap is recording already; stop that first");
  }
  MB_ASSIGN_OR_RETURN(recording_, Recording::Start(path, if_taken));
  UpdateWarmPaths();
  return absl::OkStatus();
}

absl::Status Heap::StopRecording() {
  MB_ASSIGN_OR_RETURN(const Lock lock, LockIfUsable());
  const std::shared_ptr<Recording> recording = std::exchange(recording_, nullptr);
  UpdateWarmPaths();
  return recording != nullptr ? recording->Flush() : absl::OkStatus();
}

// The warm path writes no trace, so it is disabled while the heap is recording.
void Heap::UpdateWarmPaths() {
  for (const std::unique_ptr<StreamCache>& cache : caches_.all()) {
    cache->tracing = recording_ != nullptr;
    cache->UpdateWarmPath();
  }
}

void Heap::Close() {
  // The streams and the driver may be gone, and the process's death releases everything.
  if (stream::ExitGuard::Exiting()) return;
  absl::StatusOr<Lock> lock = LockIfUsable();
  if (!lock.ok()) return;
  closed_ = true;
  idle_callback_ = nullptr;
  if (recording_ != nullptr) std::exchange(recording_, nullptr)->FlushOrWarn();
  for (const std::unique_ptr<StreamCache>& cache : caches_.all()) CloseCache(*cache);
  MarkLeakedGraphSegments();
  ReleaseUnwanted(*lock, [](const MappedSegment&) { return true; });
  UnreserveEmptyRanges();
}

MemberReport Heap::ReportFor(const MemberState& member) {
  UsageCounter usage;
  if (member.cache == nullptr) {
    usage = member.usage;
  } else {
    const std::lock_guard guard(member.cache->lock);
    usage = member.usage;
  }
  return {member.id,         member.name,       Bytes(member.max),
          Bytes(usage.used), Bytes(usage.peak), member.refusals};
}

// Adds up the caches' usage, and updates the peak. The peak is only sampled, because an exact one
// over several streams would need a counter that they all write.
PoolUsage Heap::SampleUsage() const {
  uint64_t used = 0;
  for (const std::unique_ptr<StreamCache>& cache : caches_.all()) {
    const std::lock_guard guard(cache->lock);
    used += cache->usage.used;
    peak_used_ = std::max({peak_used_, cache->usage.peak, used});
  }
  return {Bytes(reserved_.used), Bytes(reserved_.peak), Bytes(used), Bytes(peak_used_)};
}

HeapReport Heap::Report() const {
  if (fork_detector_.inherited()) return {};
  const std::lock_guard lock(mutex_);
  HeapReport report{segments_.size(), SampleUsage(), Bytes(graph_bytes_),
                    Bytes(quarantined_bytes_)};
  for (const std::shared_ptr<MemberState>& member : members_) {
    MemberReport figures = ReportFor(*member);
    if (!member->detached || !figures.used.zero()) report.members.push_back(std::move(figures));
  }
  return report;
}

SourceCallCounts Heap::source_calls() const {
  if (fork_detector_.inherited()) return {};
  const std::lock_guard lock(mutex_);
  return source_calls_;
}

}  // namespace mb::heap
