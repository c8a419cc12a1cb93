// The per-stream state of a Heap, and with it the warm path: the fast path of allocating and
// freeing, which takes only that stream's lock.

#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/heap/arena/arena.h"
#include "client/heap/biased_lock.h"
#include "client/heap/fence_set.h"
#include "client/stream/process_lifetime.h"
#include "client/stream/stream_backend.h"

namespace mb::heap {

// CUDA's legacy default stream has two handles, null and CU_STREAM_LEGACY. The heap uses null.
inline constexpr std::nullptr_t kLegacyStream = nullptr;
// Its id in the heap. It is never destroyed, and the driver cannot always be asked about it.
inline constexpr uint64_t kLegacyId = uint64_t{1} << 63;
inline stream::Stream Canonical(stream::Stream stream) {
  return stream == CU_STREAM_LEGACY ? kLegacyStream : stream;
}

// A number of bytes, and its high-water mark.
struct UsageCounter {
  void Add(uint64_t size) { peak = std::max(peak, used += size); }

  uint64_t used = 0;
  uint64_t peak = 0;
};

struct StreamCache;
struct GraphMemory;
struct PendingFree;

// The limit and the usage of a Member. If the member has a `cache`, all its blocks are there and
// that cache's lock guards `usage`. The heap's lock guards everything else.
struct alignas(64) MemberState {
  bool Admits(uint64_t size) const { return size <= max - usage.used || max == UINT64_MAX; }

  UsageCounter usage;
  uint64_t max = UINT64_MAX;
  StreamCache* cache = nullptr;  // Of the stream that it is attached to, if any.
  uint64_t id = 0;
  uint64_t refusals = 0;
  bool detached = false;  // The Member is gone, but its blocks may still be live.
  bool skips_capture_check = false;
  std::string name;
};

// One CUDA stream's live and free blocks, like a thread cache in tcmalloc. The stream can reuse its
// free blocks at once, because its work runs in order. Another stream can reuse one only after a
// fence that was recorded after the free has passed.
struct alignas(64) StreamCache {
  // The warm path. Null if the allocation needs the heap's slow path, or if `on` is not this
  // cache's stream. A null `member` means the oldest one.
  void* TryAllocate(uint64_t bytes, stream::Stream on, MemberState* member) {
    if (bytes - 1 >= kMaxBlock) return nullptr;
    const uint64_t size = RoundToGranule(bytes);
    const BiasedLock::Guard guard(lock);
    if (!warm || stream != on) return nullptr;
    if (member == nullptr) member = oldest_member;
    if (!member->Admits(size) || !CallFollowsEarlierFrees()) return nullptr;
    return AllocateOwn(size, *member, /*needs_slow_free=*/false);
  }

  // kMiss: nothing was freed, so use the slow path. kFreedNotifyIdle: call Heap::NotifyIdle.
  enum class FreeResult { kMiss, kFreed, kFreedNotifyIdle };
  // The warm path. Without `on`, it frees on this cache's stream, whichever that is.
  FreeResult TryFree(uintptr_t address, std::optional<stream::Stream> on) {
    const BiasedLock::Guard guard(lock);
    BlockNode** link = arena.Lookup(address);
    if (!warm || (on && stream != *on) || *link == nullptr || (*link)->needs_slow_free) {
      return FreeResult::kMiss;
    }
    if (!CallFollowsEarlierFrees()) return FreeResult::kMiss;
    dirty = true;
    return FreeOwn(link) ? FreeResult::kFreedNotifyIdle : FreeResult::kFreed;
  }

  // The methods from here to FreeInPlace need `lock`.
  //
  // Whether the present call follows all of the cache's earlier frees in the stream's order. It
  // does not in a graph capture, nor on the legacy stream in another thread than `thread`. Holding
  // the lock of a warm cache keeps its stream from being detached, and so from being destroyed.
  bool CallFollowsEarlierFrees() const {
    if (stream == kLegacyStream && thread != stream::ThreadNumber()) return false;
    return !checks_captures || !stream_backend->MayBeCapturing(stream);
  }
  // Whether a call on the unattached stream `id`, which is not capturing, may use this cache now.
  bool ServesUnattached(uint64_t id) const {
    return warm_unattached && last_fence.stream_id == id &&
           (stream != kLegacyStream || thread == stream::ThreadNumber());
  }
  // Null if no free block is at hand.
  void* AllocateOwn(uint64_t size, MemberState& member, bool needs_slow_free) {
    BlockNode* block = arena.PopFastBin(size);
    if (block == nullptr) {
      BlockNode* from = arena.Find(size);
      if (from == nullptr) [[unlikely]] {
        // Here and not on the slow path, where threads would queue for the heap's lock.
        arena.ConsolidateFastBins();
        from = arena.Find(size);
        if (from == nullptr) return nullptr;
      }
      block = arena.Carve(from, size);
    }
    return CountAllocation(block, member, needs_slow_free);
  }
  // Like FreeInPlace, but the block may go into a fast bin.
  bool FreeOwn(BlockNode** link) {
    if (!notify_on_idle && usage.used != (*link)->size && arena.PushFastBin(*link)) {
      CountFree(**link);
      return false;
    }
    return FreeInPlace(link);
  }
  void* AllocateFrom(BlockNode* from, uint64_t size, MemberState& member, bool needs_slow_free) {
    return CountAllocation(arena.Carve(from, size), member, needs_slow_free);
  }
  void* CountAllocation(BlockNode* block, MemberState& member, bool needs_slow_free) {
    const uint64_t size = block->size;
    block->member = &member;
    block->needs_slow_free = needs_slow_free;
    member.usage.Add(size);
    usage.Add(size);
    return reinterpret_cast<void*>(block->address);
  }
  void CountFree(const BlockNode& block) {
    block.member->usage.used -= block.size;
    usage.used -= block.size;
  }
  // Frees a block into this cache's arena. Returns true, and clears `notify_on_idle`, if that flag
  // was set and the free may have made a segment idle.
  bool FreeInPlace(BlockNode** link) {
    CountFree(**link);
    if (usage.used == 0) [[unlikely]] {
      // So that a workload which is repeated starts from the same state.
      const uintptr_t address = (*link)->address;
      arena.ConsolidateFastBins();
      link = arena.Lookup(address);
      was_emptied = true;
    }
    const BlockNode* merged = arena.Free(link);
    return notify_on_idle && MayIdleASegment(merged) && std::exchange(notify_on_idle, false);
  }

  bool MayIdleASegment(const BlockNode* free) const {
    if (!chunked) return Arena::StartsSpan(free) && Arena::EndsSpan(free);
    return Arena::StartsSpan(free) || Arena::EndsSpan(free) || free->size >= kSegmentUnit.count();
  }

  bool attached() const { return !members.empty(); }
  // Whether the stream is known to exist, so that a fence can be recorded at any time.
  bool stream_is_alive() const { return attached() || stream == kLegacyStream; }

  // These need the heap's lock, and take `lock`.
  void DisableWarmPath();  // Until the next UpdateWarmPath.
  void UpdateWarmPath();   // Recomputes `warm`, `checks_captures` and `oldest_member`.
  void SetWarmUnattached(bool value);
  void Defer(std::shared_ptr<PendingFree> pending);
  StreamFence LastFence();  // It is not recorded again while a copy exists.
  bool IsDirty();
  void SetDirty(bool value);
  void SetThread(uint64_t number);
  // These remove memory from the cache: the live block at `address`, if any, or every free block.
  std::optional<Range> ExtractLiveBlock(uintptr_t address);
  std::vector<Range> TakeFreeBlocks();

  // Taken after the heap's lock, and held across no driver call but the capture check and an
  // unattached stream's fence.
  BiasedLock lock;

  // These are written under both locks.
  //
  // The warm path is open: the stream is attached, and is not faulted, being traced or in an
  // announced capture.
  bool warm = false;
  // The same for an unattached stream, which also has no deferred frees. Whatever might end that
  // clears it, and the stream's next slow call sets it again.
  bool warm_unattached = false;
  bool checks_captures = true;  // False if all of its members skip the capture check.
  stream::Stream stream = CU_STREAM_PER_THREAD;  // May be destroyed, unless stream_is_alive().
  stream::StreamBackend* stream_backend = nullptr;
  // For a per-thread stream, its thread. For the legacy stream, the one thread that has made all
  // the frees since the last fence, or zero. See Heap::ClaimForThisThread.
  uint64_t thread = 0;
  MemberState* oldest_member = nullptr;
  bool chunked = false;    // On the vmm backing, where adjacent spans are joined.
  StreamFence last_fence;  // Copy it only with LastFence().

  // Guarded by `lock`.
  bool dirty = false;           // Some free block is not covered by `last_fence`.
  bool notify_on_idle = false;  // The heap wants to hear when a segment may have become idle.
  bool was_emptied = false;     // It has been without a live block since it last grew.
  UsageCounter usage;
  Arena arena;
  MemberState no_member{.cache = this};  // Counts the blocks that belong to no member.

  // Guarded by the heap's lock.
  bool tracing = false;  // The heap records a trace, so every call must reach it.
  std::vector<MemberState*> members;
  std::shared_ptr<GraphMemory> capture;  // Between BeginCapture and EndCapture.
  // Freed memory that waits for the cache's next fence, because a capture forbade recording one.
  std::vector<std::shared_ptr<PendingFree>> deferred;
  absl::Status fault;               // Why the stream cannot be fenced any more, if so.
  bool was_stolen_from = false;     // Another stream has taken its idle memory since its last miss.
  int misses_after_steal = 0;       // How often it has missed after such a theft.
  bool has_foreign_blocks = false;  // It holds blocks that were allocated elsewhere and freed here.
};

}  // namespace mb::heap
