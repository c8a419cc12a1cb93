#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/memory/allocation.h"
#include "client/stream/parked_queue.h"

namespace mb::memory {

// One counted reference to a buffer; this is what a membroker_buffer handle holds. A buffer is an
// Allocation, or a placeholder that gets one later from Bind. The last reference releases the
// allocation. Whoever destroys a reference promises that the GPU work which used it has finished.
// Threads: any, until it is freed or moved from.
class Buffer {
 public:
  // Null makes a placeholder.
  explicit Buffer(std::shared_ptr<Allocation> allocation);
  Buffer(Buffer&&) = default;
  Buffer& operator=(Buffer&&) = delete;
  ~Buffer() { End(/*finished=*/true).IgnoreError(); }

  // Another reference to the same buffer.
  Buffer Share() const;
  // Null for a placeholder.
  std::shared_ptr<Allocation> allocation() const;

  // Takes the allocation of `reserved`, which becomes a placeholder.
  absl::Status Bind(const Buffer& reserved) const;

  // These end the reference. Free is for work that may still be running, and FreeFinished for work
  // that is known to have finished. FreeAfter keeps the reference until the work now on `stream`
  // has finished. ToPayload wraps the reference for a ParkedQueue, which holds it until GPU work
  // has finished.
  absl::Status Free() && { return End(/*finished=*/false); }
  absl::Status FreeFinished() && { return End(/*finished=*/true); }
  absl::Status FreeAfter(stream::Stream stream) &&;
  stream::Payload ToPayload() &&;

 private:
  struct Shared;

  Buffer() = default;
  absl::Status End(bool finished);

  std::shared_ptr<Shared> shared_;
};

}  // namespace mb::memory
