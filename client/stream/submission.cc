#include "client/stream/submission.h"

#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "common/base/status_macros.h"

namespace mb::stream {

// The lists of finished submissions are kept for later ones, with their capacity.
struct Submission::Owners {
  static std::unique_ptr<Owners> Take() {
    for (std::atomic<Owners*>& slot : spare) {
      if (slot.load(std::memory_order_relaxed) == nullptr) continue;
      if (Owners* owners = slot.exchange(nullptr)) return std::unique_ptr<Owners>(owners);
    }
    return std::make_unique<Owners>();
  }

  static void Recycle(std::unique_ptr<Owners> owners) {
    owners->leases.clear();
    owners->payloads.clear();
    for (std::atomic<Owners*>& slot : spare) {
      if (slot.load(std::memory_order_relaxed) != nullptr) continue;
      owners.reset(slot.exchange(owners.release()));
      if (owners == nullptr) return;
    }
  }

  static inline std::array<std::atomic<Owners*>, 1024> spare{};

  std::vector<AccessLease> leases;
  std::vector<Payload> payloads;
};

namespace {

absl::Status CompleteError() {
  return absl::FailedPreconditionError("the submission is complete; start a new one for more work");
}

}  // namespace

Submission::Submission(std::shared_ptr<Timeline> timeline, ParkedQueue queue, Stream stream)
    : timeline_(std::move(timeline)),
      queue_(std::move(queue)),
      stream_(stream),
      thread_(ThreadNumber()),
      owners_(Owners::Take()) {
  queue_.CountSubmission(+1);
}

Submission::~Submission() {
  if (origin_.inherited()) {
    queue_.Leak({std::move(owners_)}, "inherited");
  } else {
    Finish().IgnoreError();
  }
}

absl::Status Submission::Retain(Payload payload) {
  if (origin_.inherited()) return InheritedError();
  if (const std::lock_guard lock(mutex_); owners_ != nullptr) {
    owners_->payloads.push_back(std::move(payload));
    return absl::OkStatus();
  }
  Drop(std::move(payload));
  return CompleteError();
}

absl::Status Submission::Retain(AccessLease lease) {
  if (origin_.inherited()) return InheritedError();
  const std::lock_guard lock(mutex_);
  if (owners_ == nullptr) return CompleteError();
  owners_->leases.push_back(lease);
  return absl::OkStatus();
}

absl::Status Submission::Record(Payload payload) {
  if (origin_.inherited()) return InheritedError();
  std::unique_lock lock(mutex_);
  const bool complete = owners_ == nullptr;
  lock.unlock();
  if (!complete) {
    const absl::StatusOr<Capture> capture = timeline_->CaptureOf(stream_);
    if (capture.ok() && capture->state == Capture::State::kActive) {
      return queue_.GiveToGraph(*timeline_, capture->graph, std::move(payload));
    }
  }
  return Retain(std::move(payload));
}

void Submission::Complete() {
  if (std::unique_ptr<Owners> owners = TakeOwners()) Release(std::move(owners));
}

absl::Status Submission::Finish() {
  std::unique_ptr<Owners> owners = TakeOwners();
  if (owners == nullptr) return absl::OkStatus();
  absl::Status status;
  if (!owners->leases.empty() || !owners->payloads.empty()) status = ProveFinished();
  if (status.ok()) {
    Release(std::move(owners));
    return status;
  }
  // Ending a lease would let another access race with this work, so leases are leaked too.
  Bytes bytes;
  for (const Payload& payload : owners->payloads) bytes += payload.bytes;
  queue_.Leak({std::move(owners), bytes}, status.ToString());
  return status;
}

std::unique_ptr<Submission::Owners> Submission::TakeOwners() {
  if (origin_.inherited()) return nullptr;
  const std::lock_guard lock(mutex_);
  if (owners_ != nullptr) queue_.CountSubmission(-1);
  return std::move(owners_);
}

void Submission::Release(std::unique_ptr<Owners> owners) {
  for (const AccessLease& lease : owners->leases) lease.release(lease.owner, lease.id);
  for (Payload& payload : owners->payloads) Drop(std::move(payload));
  Owners::Recycle(std::move(owners));
}

void Submission::Drop(Payload payload) const {
  if (payload.blocks) queue_.Park(nullptr, std::move(payload));
}

absl::Status Submission::ProveFinished() const {
  // Here the per-thread handle would name another stream than the one that has the work. A fence on
  // the legacy stream follows the work of every thread's own.
  const bool elsewhere = stream_ == CU_STREAM_PER_THREAD && thread_ != ThreadNumber();
  Stream stream = elsewhere ? CU_STREAM_LEGACY : stream_;
  MB_ASSIGN_OR_RETURN(const Capture capture, timeline_->CaptureOf(stream));
  if (capture.state == Capture::State::kNone) {
    if (!elsewhere) return timeline_->Synchronize(stream);
    MB_ASSIGN_OR_RETURN(const std::shared_ptr<Fence> fence, timeline_->Record(stream));
    return fence->Wait();
  }
  return absl::FailedPreconditionError(
      "the submission ended during a capture; end the capture first, or record what the graph "
      "uses");
}

}  // namespace mb::stream
