#include "client/stream/submission.h"

#include <array>
#include <atomic>
#include <utility>
#include <vector>

#include "common/base/status_macros.h"

namespace mb::stream {

// The lists of finished submissions are kept for later ones, with their capacity.
struct Submission::Retained {
  static std::unique_ptr<Retained> Take() {
    for (std::atomic<Retained*>& slot : spare) {
      if (slot.load(std::memory_order_relaxed) == nullptr) continue;
      if (Retained* retained = slot.exchange(nullptr)) return std::unique_ptr<Retained>(retained);
    }
    return std::make_unique<Retained>();
  }

  static void Recycle(std::unique_ptr<Retained> retained) {
    retained->leases.clear();
    retained->payloads.clear();
    for (std::atomic<Retained*>& slot : spare) {
      if (slot.load(std::memory_order_relaxed) != nullptr) continue;
      retained.reset(slot.exchange(retained.release()));
      if (retained == nullptr) return;
    }
  }

  static inline std::array<std::atomic<Retained*>, 1024> spare{};

  std::vector<AccessLease> leases;
  std::vector<Payload> payloads;
};

namespace {

absl::Status AlreadyCompleteError() {
  return absl::FailedPreconditionError("the submission is complete; start a new one for more work");
}

}  // namespace

Submission::Submission(std::shared_ptr<StreamBackend> stream_backend, ParkedQueue queue,
                       Stream stream)
    : stream_backend_(std::move(stream_backend)),
      queue_(std::move(queue)),
      stream_(stream),
      thread_(ThreadNumber()),
      retained_(Retained::Take()) {
  queue_.CountSubmission(+1);
}

Submission::~Submission() {
  if (fork_detector_.inherited()) {
    queue_.Leak({std::move(retained_)}, "inherited");
  } else {
    Finish().IgnoreError();
  }
}

absl::Status Submission::Retain(Payload payload) {
  if (fork_detector_.inherited()) return InheritedError();
  if (const std::lock_guard lock(mutex_); retained_ != nullptr) {
    retained_->payloads.push_back(std::move(payload));
    return absl::OkStatus();
  }
  Drop(std::move(payload));
  return AlreadyCompleteError();
}

absl::Status Submission::Retain(AccessLease lease) {
  if (fork_detector_.inherited()) return InheritedError();
  const std::lock_guard lock(mutex_);
  if (retained_ == nullptr) return AlreadyCompleteError();
  retained_->leases.push_back(lease);
  return absl::OkStatus();
}

absl::Status Submission::Record(Payload payload) {
  if (fork_detector_.inherited()) return InheritedError();
  std::unique_lock lock(mutex_);
  const bool complete = retained_ == nullptr;
  lock.unlock();
  if (!complete) {
    const absl::StatusOr<Capture> capture = stream_backend_->CaptureOf(stream_);
    if (capture.ok() && capture->state == Capture::State::kActive) {
      return queue_.RetainForGraph(*stream_backend_, capture->graph, std::move(payload));
    }
  }
  return Retain(std::move(payload));
}

void Submission::Complete() {
  if (std::unique_ptr<Retained> retained = TakeRetained()) Release(std::move(retained));
}

absl::Status Submission::Finish() {
  std::unique_ptr<Retained> retained = TakeRetained();
  if (retained == nullptr) return absl::OkStatus();
  absl::Status status;
  if (!retained->leases.empty() || !retained->payloads.empty()) status = ProveFinished();
  if (status.ok()) {
    Release(std::move(retained));
    return status;
  }
  // Ending a lease would let another access race with this work, so leases are leaked too.
  Bytes bytes;
  for (const Payload& payload : retained->payloads) bytes += payload.bytes;
  queue_.Leak({std::move(retained), bytes}, status.ToString());
  return status;
}

std::unique_ptr<Submission::Retained> Submission::TakeRetained() {
  if (fork_detector_.inherited()) return nullptr;
  const std::lock_guard lock(mutex_);
  if (retained_ != nullptr) queue_.CountSubmission(-1);
  return std::move(retained_);
}

void Submission::Release(std::unique_ptr<Retained> retained) {
  for (const AccessLease& lease : retained->leases) lease.release(lease.owner, lease.id);
  for (Payload& payload : retained->payloads) Drop(std::move(payload));
  Retained::Recycle(std::move(retained));
}

void Submission::Drop(Payload payload) const {
  if (payload.blocks) queue_.Park(nullptr, std::move(payload));
}

absl::Status Submission::ProveFinished() const {
  // Here the per-thread handle would name another stream than the one that has the work. A fence on
  // the legacy stream follows the work of every thread's own.
  const bool on_other_thread = stream_ == CU_STREAM_PER_THREAD && thread_ != ThreadNumber();
  Stream stream = on_other_thread ? CU_STREAM_LEGACY : stream_;
  MB_ASSIGN_OR_RETURN(const Capture capture, stream_backend_->CaptureOf(stream));
  if (capture.state == Capture::State::kNone) {
    if (!on_other_thread) return stream_backend_->Synchronize(stream);
    MB_ASSIGN_OR_RETURN(const std::shared_ptr<Fence> fence, stream_backend_->Record(stream));
    return fence->Wait();
  }
  return absl::FailedPreconditionError(
      "the submission ended during a capture; end the capture first, or record what the graph "
      "uses");
}

}  // namespace mb::stream
