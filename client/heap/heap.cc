#include "client/heap/heap.h"

#include <algorithm>
#include <utility>

#include "client/heap/recording.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

using CaptureState = stream::Capture::State;

// The legacy stream is never destroyed, and the driver cannot always be asked about it.
constexpr uint64_t kLegacyId = uint64_t{1} << 63;

}  // namespace

Heap::Heap(HeapSettings settings)
    : settings_(std::move(settings)),
      space_(settings_.source->chunk_space()),
      lanes_(space_ != nullptr) {
  BiasedLock::CanFavour();  // So that no allocation pays for finding out.
}

absl::StatusOr<Heap::Lock> Heap::Enter() const {
  if (origin_.inherited()) return stream::InheritedError();
  Lock lock(mutex_);
  if (closed_) return absl::FailedPreconditionError("the heap has been destroyed; make a new one");
  return lock;
}

absl::StatusOr<Lane*> Heap::OpenLane(stream::Stream stream) {
  uint64_t id = kLegacyId;
  if (stream != kLegacyStream) {
    MB_ASSIGN_OR_RETURN(id, settings_.timeline->Identify(stream));
  }
  Lane& lane = lanes_.Open(id, stream);
  const std::lock_guard guard(lane.lock);
  lane.watched |= wake_ != nullptr;
  lane.timeline = settings_.timeline.get();
  if (stream == CU_STREAM_PER_THREAD) lane.thread = stream::ThreadNumber();
  return &lane;
}

absl::StatusOr<Heap::Target> Heap::Resolve(stream::Stream stream) {
  Target target{.stream = stream, .lane = lanes_.Attached(stream)};
  if (target.lane != nullptr && target.lane->capture != nullptr) {
    return Target{stream, target.lane, target.lane->capture, /*paused=*/true};
  }
  // The quick query would answer for the legacy stream of whichever context is current.
  if (target.lane != nullptr && stream != kLegacyStream && target.lane->deferred.empty() &&
      !settings_.timeline->MayBeCapturing(stream)) {
    return target;
  }
  const absl::StatusOr<stream::Capture> capture = settings_.timeline->CaptureOf(stream);
  if (!capture.ok()) {
    if (target.lane == nullptr) return capture.status();
    Fault(*target.lane, capture.status());
    return target;
  }
  target.paused = capture->state != CaptureState::kNone;
  target.failed = capture->state == CaptureState::kInvalidated;
  if (capture->state == CaptureState::kActive) {
    target.capture = HoldFor(*capture);
  } else if (target.lane == nullptr && !target.failed) {
    MB_ASSIGN_OR_RETURN(target.lane, OpenLane(stream));
  }
  if (capture->state == CaptureState::kImplicit) {
    // To a caller that was built with per-thread default streams, null is its thread's own stream.
    const absl::StatusOr<stream::Capture> own = settings_.timeline->CaptureOf(CU_STREAM_PER_THREAD);
    if (own.ok() && own->state == CaptureState::kActive) {
      target.stream = CU_STREAM_PER_THREAD;
      target.capture = HoldFor(*own);
    }
  }
  if (!target.paused && !target.lane->deferred.empty()) RecordFence(*target.lane);
  return target;
}

bool Heap::CanFence(Lane& lane) {
  if (!lane.lasting() || lane.capture != nullptr || !lane.fault.ok()) return false;
  const absl::StatusOr<stream::Capture> capture = settings_.timeline->CaptureOf(lane.stream);
  if (!capture.ok()) {
    Fault(lane, capture.status());
    return false;
  }
  if (capture->state == CaptureState::kNone) return true;
  if (wake_ != nullptr || !lane.deferred.empty()) ResumeAfterCaptures();
  return false;
}

// False if the lane has faulted, or if its stream has begun a capture since it was last asked. Any
// thread fences an attached stream, so that can happen at any moment.
bool Heap::RecordFence(Lane& lane) {
  if (!lane.fault.ok()) return false;
  // A free that comes between these two steps is covered too, and only marks the lane again.
  lane.SetDirty(false);
  stream::Timeline& timeline = *settings_.timeline;
  absl::StatusOr<std::shared_ptr<stream::Fence>> fence =
      lane.attached() ? timeline.RecordUnlessCaptured(lane.stream) : timeline.Record(lane.stream);
  if (!fence.ok()) {
    Fault(lane, fence.status());
    return false;
  }
  if (*fence == nullptr) {
    lane.SetDirty(true);
    ResumeAfterCaptures();
    return false;
  }
  lane.mark.fence = *std::move(fence);
  lane.mark.order = ++fences_;
  ReleaseDeferred(lane, /*fenced=*/true);
  return true;
}

void Heap::FenceIfDirty(Lane& lane) {
  if ((lane.IsDirty() || !lane.deferred.empty()) && CanFence(lane)) RecordFence(lane);
}

// Tells whether the calling thread may reuse the lane's free blocks at once. Code that was built
// with per-thread default streams passes null for its thread's own stream, and the heap cannot tell
// it from code that means the legacy stream. So blocks pass between threads there only behind a
// fence. A fence on the legacy stream follows the earlier work of every thread's own stream, and
// precedes the later work, so nobody has to wait for it.
bool Heap::ClaimForThisThread(Lane& lane) {
  if (lane.stream != kLegacyStream || lane.thread == stream::ThreadNumber()) return true;
  lane.SetThread(0);
  FenceIfDirty(lane);
  if (lane.IsDirty()) return false;
  lane.SetThread(stream::ThreadNumber());
  return true;
}

void Heap::Fault(Lane& lane, const absl::Status& why) {
  lane.fault.Update(why);
  lane.Refresh();
  for (const Range& range : lane.TakeFreeBlocks()) Quarantine(range);
  ReleaseDeferred(lane, /*fenced=*/false);
}

absl::Status Heap::Attach(const std::shared_ptr<Account>& account,
                          std::optional<stream::Stream> stream) {
  if (stream && *stream != CU_STREAM_PER_THREAD) {
    Lane* lane = lanes_.Attached(*stream);
    if (lane == nullptr) {
      MB_ASSIGN_OR_RETURN(const stream::Capture capture, settings_.timeline->CaptureOf(*stream));
      if (capture.state == CaptureState::kActive || capture.state == CaptureState::kInvalidated) {
        return absl::FailedPreconditionError("the stream is capturing; attach it before that");
      }
      MB_ASSIGN_OR_RETURN(lane, OpenLane(*stream));
    }
    account->lane = lane;
    lane->members.push_back(account.get());
    lane->recorded = recording_ != nullptr;
    lane->Refresh();
    if (lane->members.size() == 1) lanes_.NoteAttachment(*lane);
  }
  std::erase_if(accounts_, [](const std::shared_ptr<Account>& old) {
    return old->detached && ReportOn(*old).used.zero();
  });
  accounts_.push_back(account);
  return absl::OkStatus();
}

void Heap::Detach(Account& account) {
  account.detached = true;
  if (account.lane == nullptr) return;
  Lane& lane = *account.lane;
  if (lane.members.size() > 1) {
    std::erase(lane.members, &account);
    return lane.Refresh();
  }
  // This is the last moment at which the stream is known to exist.
  lane.Cool();
  if (lane.capture != nullptr) AbandonCapture(lane);
  FenceIfDirty(lane);
  if (lane.IsDirty() && lane.stream != kLegacyStream) {
    // A capture forbids the fence. Resolving keeps that capture known once the stream is not.
    Resolve(lane.stream).IgnoreError();
    Defer(lane, lane.TakeFreeBlocks());
  }
  lane.members.clear();
  lane.comebacks = 0;
  lane.Refresh();
  lanes_.NoteAttachment(lane);
  Announce();
}

absl::Status Heap::StartRecording(const std::string& path, trace::IfTaken if_taken) {
  MB_ASSIGN_OR_RETURN(const Lock lock, Enter());
  if (recording_ != nullptr) {
    return absl::FailedPreconditionError("the heap is recording already; stop that first");
  }
  MB_ASSIGN_OR_RETURN(recording_, Recording::Start(path, if_taken));
  RouteCalls();
  return absl::OkStatus();
}

absl::Status Heap::StopRecording() {
  MB_ASSIGN_OR_RETURN(const Lock lock, Enter());
  const std::shared_ptr<Recording> recording = std::exchange(recording_, nullptr);
  RouteCalls();
  return recording != nullptr ? recording->Flush() : absl::OkStatus();
}

// The warm path knows nothing of recordings, so it is closed while there is one.
void Heap::RouteCalls() {
  for (const std::unique_ptr<Lane>& lane : lanes_.all()) {
    lane->recorded = recording_ != nullptr;
    lane->Refresh();
  }
}

void Heap::Close() {
  // The streams and the driver may be gone, and the process's death releases everything.
  if (stream::ExitGuard::Exiting()) return;
  absl::StatusOr<Lock> lock = Enter();
  if (!lock.ok()) return;
  closed_ = true;
  wake_ = nullptr;
  if (recording_ != nullptr) std::exchange(recording_, nullptr)->FlushOrWarn();
  for (const std::unique_ptr<Lane>& lane : lanes_.all()) Evacuate(*lane);
  TaintLostHolds();
  Dismiss(*lock, [](const Holding&) { return true; });
  UnreserveEmptyRanges();
}

MemberReport Heap::ReportOn(const Account& account) {
  Meter meter;
  if (account.lane == nullptr) {
    meter = account.meter;
  } else {
    const std::lock_guard guard(account.lane->lock);
    meter = account.meter;
  }
  return {account.id,        account.name,      Bytes(account.max),
          Bytes(meter.used), Bytes(meter.peak), account.refusals};
}

// An exact peak over several streams would need a counter that they all write.
PoolUsage Heap::Usage() const {
  uint64_t used = 0;
  for (const std::unique_ptr<Lane>& lane : lanes_.all()) {
    const std::lock_guard guard(lane->lock);
    used += lane->meter.used;
    peak_used_ = std::max({peak_used_, lane->meter.peak, used});
  }
  return {Bytes(reserved_.used), Bytes(reserved_.peak), Bytes(used), Bytes(peak_used_)};
}

HeapReport Heap::Report() const {
  if (origin_.inherited()) return {};
  const std::lock_guard lock(mutex_);
  HeapReport report{holdings_.size(), Usage(), Bytes(graph_bytes_), Bytes(quarantined_)};
  for (const std::shared_ptr<Account>& account : accounts_) {
    MemberReport member = ReportOn(*account);
    if (!account->detached || !member.used.zero()) report.members.push_back(std::move(member));
  }
  return report;
}

Traffic Heap::traffic() const {
  if (origin_.inherited()) return {};
  const std::lock_guard lock(mutex_);
  return traffic_;
}

}  // namespace mb::heap
