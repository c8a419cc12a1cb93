#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "client/stream/stream_backend.h"

// Tracks the GPU work that must finish before a heap may reuse freed memory.
namespace mb::heap {

// A fence (a recorded CUDA event), with the stream that it was recorded on. A fence of the same
// stream with a higher `sequence` covers all the work that this one does.
struct StreamFence {
  uint64_t stream_id = 0;
  uint64_t sequence = 0;
  std::shared_ptr<stream::Fence> fence;
};

// The fences that must pass before some freed memory may be reused. It keeps only the latest fence
// of each stream.
// Threads: one at a time.
class FenceSet {
 public:
  enum class Progress { kFinished, kRunning, kFaulted };

  void Add(const StreamFence& stream_fence);
  void Add(const FenceSet& others);

  // Asks the fences without blocking, and forgets those that have passed. The unfinished work of
  // the stream `own` does not count, because that stream's later work follows it anyway.
  Progress Poll(std::optional<uint64_t> own = std::nullopt);
  // Blocks until no fence is running. Call Poll afterwards to learn whether one has faulted.
  void Wait() const;

  const std::vector<StreamFence>& all() const { return fences_; }

 private:
  std::vector<StreamFence> fences_;
};

}  // namespace mb::heap
