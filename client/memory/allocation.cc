#include "client/memory/allocation.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "client/connection/interrupt.h"
#include "client/memory/attempts.h"
#include "client/memory/open_device.h"
#include "client/stream/process_lifetime.h"
#include "common/base/status_macros.h"

namespace mb::memory {

absl::StatusOr<std::shared_ptr<Allocation>> Allocation::Create(std::shared_ptr<Client> client,
                                                               DeviceIndex device, Bytes size,
                                                               Duration wait, bool lazy) {
  if (size.zero()) return absl::InvalidArgumentError("a buffer's size must be above 0 bytes");
  auto allocation = std::make_shared<Allocation>(std::move(client), device, size);
  MB_RETURN_IF_ERROR(allocation->Acquire(wait, lazy));
  return allocation;
}

absl::Status Allocation::Acquire(Duration wait, bool lazy) {
  Info next = info();
  if (!lazy) {
    // The context takes memory too, which the daemon should see before it decides.
    MB_ASSIGN_OR_RETURN(next.mapper, OpenDevice(*client_, next.device, wait));
    client_->PrepareToPark();
  }
  const ChargeId target = next.segment.id;
  bool granted = false;
  SegmentRequest request(*client_, next.device, SegmentPurpose::kBuffer, next.size,
                         [&](const v1::Segment& segment) {
                           granted = true;
                           next.segment = {ChargeId{segment.id()}};
                           next.ipc_handle = segment.ipc_handle();
                           if (lazy) return absl::OkStatus();
                           const absl::StatusOr<std::byte*> base = next.mapper->Map(segment);
                           if (base.ok())
                             next.segment = {next.segment.id, *base, Bytes(segment.size_bytes())};
                           return base.status();
                         });
  request.wire.set_lazy(lazy);
  request.wire.set_resolve_id(Raw(target));
  absl::Status status = RunAttempts(*client_, next.device, wait, request);

  const std::lock_guard lock(mutex_);
  if (status.ok()) {
    info_ = std::move(next);
  } else if (granted) {
    // A segment that could not be mapped was freed with its id, so the next try asks for a new one.
    info_.segment = {};
  }
  return status;
}

absl::StatusOr<std::byte*> Allocation::Resolve(Duration wait) {
  std::unique_lock lock(mutex_);
  if (resolver_ == std::this_thread::get_id()) {
    return absl::FailedPreconditionError(
        "the failure callback cannot resolve the buffer whose refusal it is handling");
  }
  {
    const connection::Interruptible waiting;
    MB_RETURN_IF_ERROR(connection::AwaitOrInterrupt(
        resolved_, lock, kNever, [&] { return resolver_ == std::thread::id(); }));
  }
  if (info_.segment.base != nullptr || release_) return info_.segment.base;
  resolver_ = std::this_thread::get_id();
  lock.unlock();
  const absl::Cleanup done = [&] {
    lock.lock();
    resolver_ = {};
    resolved_.notify_all();
  };
  MB_RETURN_IF_ERROR(Acquire(wait, /*lazy=*/false));
  return info().segment.base;
}

absl::Status Allocation::Release(bool finished) {
  if (release_) return release_(finished);
  const Info last = info();
  if (last.segment.id == ChargeId{} || stream::ExitGuard::Exiting()) return absl::OkStatus();
  const absl::Status waited =
      finished || last.mapper == nullptr ? absl::OkStatus() : last.mapper->Synchronize();
  return WithWaitError(waited, client_->Release(last.device, {last.segment}, waited.ok()));
}

Allocation::Info Allocation::info() const {
  const std::lock_guard lock(mutex_);
  return info_;
}

}  // namespace mb::memory
