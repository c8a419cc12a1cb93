// membroker, through the public library. Only the variant "unchecked" changes a default setting.

#include <algorithm>

#include "membroker/heap.hpp"
#include "tests/bench/allocators/contender.h"

namespace mb::bench {
namespace {

// A job of its own, so that its peak and its pool start from nothing.
class JobHeap {
 public:
  explicit JobHeap(const Setup& setup)
      : client_(membroker::Client::Connect(
            {.socket = setup.socket,
             .job = membroker::JobOptions{.max = setup.cap ? *setup.cap : membroker::Size()}})),
        heap_(client_) {}

  // With the idle segments of the job's pool, since those are on the device too.
  std::optional<uint64_t> PeakBytes() const {
    return std::max(client_.GetUsage().peak_bytes, client_.GetPoolReport().peak_reserved_bytes);
  }

 protected:
  membroker::Client client_;
  membroker::Heap heap_;
};

class Attached : public JobHeap {
 public:
  Attached(const Setup& setup, const membroker::MemberOptions& options) : JobHeap(setup) {
    for (void* stream : setup.streams) members_.push_back(heap_.Attach(stream, options));
  }

  void* Allocate(uint64_t bytes, uint32_t stream) { return members_[stream].Allocate(bytes); }
  void Free(void* block, uint64_t /*bytes*/, uint32_t stream) { members_[stream].Free(block); }

 private:
  std::vector<membroker::Member> members_;
};

class Unattached : public JobHeap {
 public:
  explicit Unattached(const Setup& setup) : JobHeap(setup), streams_(setup.streams) {}

  void* Allocate(uint64_t bytes, uint32_t stream) {
    return heap_.Allocate(bytes, streams_[stream]);
  }
  void Free(void* block, uint64_t /*bytes*/, uint32_t stream) {
    heap_.Free(block, streams_[stream]);
  }

 private:
  std::vector<void*> streams_;
};

}  // namespace

Contender* MakeContender(const Setup& setup) {
  if (setup.variant == "attached") return new Inlined<Attached>(setup, membroker::MemberOptions{});
  if (setup.variant == "unchecked") {
    return new Inlined<Attached>(setup, membroker::MemberOptions{.skip_capture_check = true});
  }
  if (setup.variant == "unattached") return new Inlined<Unattached>(setup);
  return nullptr;
}

}  // namespace mb::bench
