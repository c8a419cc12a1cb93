#include "client/heap/fence_set.h"

#include <algorithm>

namespace mb::heap {

void FenceSet::Add(const StreamFence& stream_fence) {
  if (stream_fence.fence == nullptr) return;
  const auto same = std::find_if(fences_.begin(), fences_.end(), [&](const StreamFence& own) {
    return own.stream_id == stream_fence.stream_id;
  });
  if (same == fences_.end()) {
    fences_.push_back(stream_fence);
  } else if (same->sequence < stream_fence.sequence) {
    *same = stream_fence;
  }
}

void FenceSet::Add(const FenceSet& others) {
  for (const StreamFence& stream_fence : others.fences_) Add(stream_fence);
}

FenceSet::Progress FenceSet::Poll(std::optional<uint64_t> own) {
  Progress progress = Progress::kFinished;
  for (auto stream_fence = fences_.begin(); stream_fence != fences_.end();) {
    const absl::StatusOr<bool> passed = stream_fence->fence->Passed();
    if (!passed.ok()) return Progress::kFaulted;
    if (!*passed && stream_fence->stream_id != own) progress = Progress::kRunning;
    stream_fence = *passed ? fences_.erase(stream_fence) : stream_fence + 1;
  }
  return progress;
}

void FenceSet::Wait() const {
  for (const StreamFence& stream_fence : fences_) stream_fence.fence->Wait().IgnoreError();
}

}  // namespace mb::heap
