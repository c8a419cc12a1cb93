#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/heap/heap.h"

namespace mb::heap {

struct MemberOptions {
  Bytes max = Bytes::Unlimited();  // The most that its live blocks may add up to.
  std::string name;
  // The program announces every capture of the stream, so the warm (fast) path need not ask the
  // driver.
  bool skip_capture_check = false;
};

// A byte limit and usage counter inside a Heap, through which a part of a program allocates. The
// public API calls it a member, or in a cache domain a scope. A member that is opened on a stream
// attaches that stream, which opens the heap's warm (fast) path for it.
// Ownership: the stream must outlive the member. The member's blocks may outlive it, and it may
// outlive Heap::Close.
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

  // The warm path. Null or false means that the caller has to use Allocate or Free.
  void* TryAllocate(uint64_t bytes) const {
    if (cache_ == nullptr || heap_->fork_detector_.inherited()) return nullptr;
    return cache_->TryAllocate(bytes, *stream_, state_.get());
  }
  bool TryFree(void* block) const { return heap_->TryFreeIn(cache_, block, std::nullopt); }

  // `stream` defaults to the member's own. A member that has a stream allocates on no other.
  absl::StatusOr<void*> Allocate(uint64_t bytes,
                                 std::optional<stream::Stream> stream = std::nullopt,
                                 Duration wait = {}) const;
  absl::Status Free(void* block, std::optional<stream::Stream> stream = std::nullopt) const;

  // These announce a CUDA graph capture, which is needed only with `skip_capture_check`. Call
  // BeginCapture before the stream starts to capture. Call EndCapture after the capture has ended
  // but before `graph` is instantiated; `graph` is null if the capture failed.
  absl::Status BeginCapture() const;
  absl::Status EndCapture(stream::Graph graph) const;

  MemberReport Report() const;

 private:
  Member(std::shared_ptr<Heap> heap, std::shared_ptr<MemberState> state,
         std::optional<stream::Stream> stream);

  absl::StatusOr<stream::Stream> StreamForCall(std::optional<stream::Stream> named) const;
  bool IsScopeOnUnattached(stream::Stream stream) const;

  std::shared_ptr<Heap> heap_;
  std::shared_ptr<MemberState> state_;
  StreamCache* cache_;
  std::optional<stream::Stream> stream_;
};

}  // namespace mb::heap
