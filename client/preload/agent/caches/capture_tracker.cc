#include "client/preload/agent/caches/capture_tracker.h"

#include "absl/cleanup/cleanup.h"

namespace mb::preload {

CaptureTracker::Key CaptureTracker::KeyOf(CUstream stream) {
  return {stream, stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
}

void CaptureTracker::OnBegun(CUstream stream, CUcontext context) {
  if (stream == CU_STREAM_PER_THREAD) {
    thread_local const absl::Cleanup at_thread_end = [this] { OnEnded(CU_STREAM_PER_THREAD); };
  }
  const std::lock_guard lock(mutex_);
  captures_[KeyOf(stream)] = std::make_unique<Capture>(cache_access_, context);
}

CaptureTracker::Removed CaptureTracker::Remove(CUstream stream) {
  const std::lock_guard lock(mutex_);
  auto node = captures_.extract(KeyOf(stream));
  return node.empty() ? nullptr : std::move(node.mapped());
}

void CaptureTracker::OnContextEnded(CUcontext context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(captures_, [&](const auto& entry) { return entry.second->context == context; });
}

}  // namespace mb::preload
