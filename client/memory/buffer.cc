#include "client/memory/buffer.h"

#include <mutex>
#include <utility>

#include "client/stream/process_lifetime.h"

namespace mb::memory {
namespace {

// Unmapping a vmm segment waits for nothing, unlike closing an IPC handle. A fence on the legacy
// stream covers the work of every stream but the non-blocking ones, and can be put off until a
// capture has ended. A wait for the whole device would break that capture.
absl::Status ReleaseAfterBlockingStreams(const std::shared_ptr<Allocation>& memory) {
  const Allocation::Info info = memory->info();
  return memory->client()->Parked().ParkAfter(info.mapper->stream_backend(), /*stream=*/nullptr,
                                              Buffer(memory).ToPayload());
}

}  // namespace

// The count is kept by hand, so that the reference that turns out to be the last can say how to
// release the memory, and hear how that went.
struct Buffer::Shared {
  std::mutex mutex;
  std::shared_ptr<Allocation> allocation;
  size_t references = 1;
  bool freed_unfenced = false;  // A reference has ended that did not vouch for its work.
};

Buffer::Buffer(std::shared_ptr<Allocation> allocation) : shared_(std::make_shared<Shared>()) {
  shared_->allocation = std::move(allocation);
}

Buffer Buffer::Share() const {
  Buffer copy;
  copy.shared_ = shared_;
  const std::lock_guard lock(shared_->mutex);
  ++shared_->references;
  return copy;
}

std::shared_ptr<Allocation> Buffer::allocation() const {
  const std::lock_guard lock(shared_->mutex);
  return shared_->allocation;
}

absl::Status Buffer::Bind(const Buffer& reserved) const {
  if (shared_ == reserved.shared_) {
    return absl::InvalidArgumentError("a buffer cannot be bound to itself");
  }
  const std::scoped_lock lock(shared_->mutex, reserved.shared_->mutex);
  if (shared_->allocation) {
    return absl::FailedPreconditionError("the target has a segment already; bind to a placeholder");
  }
  if (!reserved.shared_->allocation) {
    return absl::FailedPreconditionError("the reserved buffer is a placeholder; allocate one");
  }
  // Another reference may stand for work in flight, and would no longer protect the memory.
  if (reserved.shared_->references > 1) {
    return absl::FailedPreconditionError(
        "the reserved buffer has other references; end them before binding it");
  }
  shared_->allocation = std::move(reserved.shared_->allocation);
  return absl::OkStatus();
}

absl::Status Buffer::FreeAfter(stream::Stream stream) && {
  const std::shared_ptr<Allocation> memory = allocation();
  if (!memory) return End(/*finished=*/true);
  const stream::ParkedQueue parked = memory->client()->Parked();
  if (const Mapper* mapper = memory->info().mapper) {
    return parked.ParkAfter(mapper->stream_backend(), stream, std::move(*this).ToPayload());
  }
  parked.Park(nullptr, std::move(*this).ToPayload());
  return absl::OkStatus();
}

stream::Payload Buffer::ToPayload() && {
  const std::shared_ptr<Allocation> memory = allocation();
  const Bytes bytes = memory ? memory->info().segment.size : Bytes();
  return {std::make_shared<Buffer>(std::move(*this)), bytes, /*blocks=*/true};
}

absl::Status Buffer::End(bool finished) {
  const std::shared_ptr<Shared> shared = std::move(shared_);
  if (!shared) return absl::OkStatus();
  std::unique_lock lock(shared->mutex);
  shared->freed_unfenced |= !finished;
  if (--shared->references > 0) return absl::OkStatus();
  const std::shared_ptr<Allocation> memory = std::move(shared->allocation);
  lock.unlock();
  if (!memory) return absl::OkStatus();
  const Allocation::Info info = memory->info();
  if (!info.ipc_handle.empty()) {
    // The work of a parked payload has finished, and closing the handle waits for any other kernel.
    return memory->Release(finished || stream::ParkedQueue::InsideDrop());
  }
  if (finished && shared->freed_unfenced && info.mapper != nullptr &&
      !stream::ExitGuard::Exiting()) {
    return ReleaseAfterBlockingStreams(memory);
  }
  return memory->Release(finished);
}

}  // namespace mb::memory
