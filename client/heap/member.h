#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/heap/heap.h"

namespace mb::heap {

struct MemberOptions {
  Bytes max = Bytes::Unlimited();
  std::string name;
  // The program announces every capture of the stream, so the warm path need not ask the driver.
  bool skip_capture_check = false;
};

// A member or scope: a limit inside a heap, usually on one stream, which it attaches.
// Ownership: its stream must outlive it. Its blocks may outlive it, and it may outlive Heap::Close.
// Threads: any.
class Member {
 public:
  // Without a stream, every call must name one. The per-thread stream is never attached, because
  // its handle means another stream in each thread.
  static absl::StatusOr<Member> Open(std::shared_ptr<Heap> heap,
                                     std::optional<stream::Stream> stream,
                                     const MemberOptions& options = {});

  Member(Member&&) = default;
  ~Member();

  // The warm path. Null or false means that the full call is needed.
  void* TryAllocate(uint64_t bytes) const {
    if (lane_ == nullptr || heap_->origin_.inherited()) return nullptr;
    return lane_->TryAllocate(bytes, *stream_, account_.get());
  }
  bool TryFree(void* block) const { return heap_->TryFreeIn(lane_, block, std::nullopt); }

  // Both default to the member's stream, and one that has a stream allocates on no other.
  absl::StatusOr<void*> Allocate(uint64_t bytes,
                                 std::optional<stream::Stream> stream = std::nullopt,
                                 Duration wait = {}) const;
  absl::Status Free(void* block, std::optional<stream::Stream> stream = std::nullopt) const;

  // Before the stream starts to capture; and after it has ended but before `graph`, which is null
  // if the capture failed, is instantiated. Needed only with `skip_capture_check`.
  absl::Status BeginCapture() const;
  absl::Status EndCapture(stream::Graph graph) const;

  MemberReport Report() const;

 private:
  Member(std::shared_ptr<Heap> heap, std::shared_ptr<Account> account,
         std::optional<stream::Stream> stream);

  absl::StatusOr<stream::Stream> Choose(std::optional<stream::Stream> named) const;

  std::shared_ptr<Heap> heap_;
  std::shared_ptr<Account> account_;
  Lane* lane_;
  std::optional<stream::Stream> stream_;
};

}  // namespace mb::heap
