// The part of Heap that serves the usual calls on an unattached stream, with the fewest driver
// calls and under that stream's lock alone. Such a stream may be destroyed after any call, so each
// call asks which stream its handle names, and each free is fenced. A fence for the whole context
// cannot make up for that later, since it would invalidate any capture in the process.

#include "client/heap/heap.h"

namespace mb::heap {

// Nothing in a capture, where asking would invalidate it.
std::optional<uint64_t> Heap::IdUnlessCapturing(stream::Stream stream) const {
  stream::StreamBackend& stream_backend = *settings_.stream_backend;
  if (stream_backend.MayBeCapturing(stream)) return std::nullopt;
  return stream == kLegacyStream ? kLegacyId : stream_backend.TryStreamId(stream);
}

void* Heap::TryAllocateUnattached(uint64_t bytes, stream::Stream stream, MemberState* scope) {
  if (bytes - 1 >= kMaxBlock) return nullptr;
  const uint64_t size = RoundToGranule(bytes);
  const std::optional<uint64_t> id = IdUnlessCapturing(stream);
  StreamCache* cache = id ? caches_.GuessWithId(*id) : nullptr;
  if (cache == nullptr) return nullptr;
  const Lock lock = scope != nullptr ? Lock(mutex_) : Lock();
  const BiasedLock::Guard guard(cache->lock);
  MemberState& member = scope != nullptr ? *scope : cache->no_member;
  if (!cache->ServesUnattached(*id) || !member.Admits(size)) return nullptr;
  return cache->AllocateOwn(size, member, /*needs_slow_free=*/scope != nullptr);
}

bool Heap::TryFreeUnattached(void* block, stream::Stream stream, bool of_scope) {
  const auto address = reinterpret_cast<uintptr_t>(block);
  const std::optional<uint64_t> id = IdUnlessCapturing(stream);
  StreamCache* cache = id ? caches_.GuessWithId(*id) : nullptr;
  if (cache == nullptr) return false;
  bool notify = false;
  {
    const Lock lock = of_scope ? Lock(mutex_) : Lock();
    if (of_scope && captured_blocks_.contains(address)) return false;
    const BiasedLock::Guard guard(cache->lock);
    BlockNode** link = cache->ServesUnattached(*id) ? cache->arena.FindLive(address) : nullptr;
    if (link == nullptr || ((*link)->needs_slow_free && !of_scope)) return false;
    // Memory in the central list may wait for the same fence, and must not wait for later work.
    const std::shared_ptr<stream::Fence>& fence = cache->last_fence.fence;
    if (fence.use_count() != 1 || !fence->TryRecordAgain(stream)) return false;
    notify = cache->FreeOwn(link);
  }
  if (notify) LockAndNotifyIdle();
  return true;
}

}  // namespace mb::heap
