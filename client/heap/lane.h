#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/heap/arena.h"
#include "client/heap/biased_lock.h"
#include "client/heap/pool.h"
#include "client/stream/process.h"
#include "client/stream/timeline.h"

namespace mb::heap {

// The legacy stream has two handles, of which the heap uses this one.
inline constexpr std::nullptr_t kLegacyStream = nullptr;
inline stream::Stream Canonical(stream::Stream stream) {
  return stream == CU_STREAM_LEGACY ? kLegacyStream : stream;
}

struct Meter {
  void Add(uint64_t size) { peak = std::max(peak, used += size); }

  uint64_t used = 0;
  uint64_t peak = 0;
};

struct Lane;
struct GraphHold;
struct KeptPiece;

// The limit and the figures of a member or scope. If it has a lane, all its blocks are there and
// that lane's lock guards `meter`; the heap's lock guards everything else.
struct alignas(64) Account {
  bool Admits(uint64_t size) const { return size <= max - meter.used || max == UINT64_MAX; }

  Meter meter;
  uint64_t max = UINT64_MAX;
  Lane* lane = nullptr;
  uint64_t id = 0;
  uint64_t refusals = 0;
  bool detached = false;
  bool skips_capture_check = false;
  std::string name;
};

// One stream's blocks. Its free blocks are reusable at once on that stream, and by others once a
// fence recorded after their free has passed.
struct alignas(64) Lane {
  // The warm path. Null if the allocation needs the heap. A null `account` is the oldest member.
  void* TryAllocate(uint64_t bytes, stream::Stream on, Account* account) {
    if (bytes - 1 >= kMaxBlock) return nullptr;
    const uint64_t size = (bytes + kGranule - 1) & ~(kGranule - 1);
    const BiasedLock::Guard guard(lock);
    if (!warm || stream != on) return nullptr;
    if (account == nullptr) account = oldest;
    if (!account->Admits(size) || !IsOrdinaryCall()) return nullptr;
    Node* block = arena.Uncache(size);
    if (block == nullptr) {
      Node* from = arena.Find(size);
      if (from == nullptr) return nullptr;
      block = arena.Carve(from, size);
    }
    return Count(block, *account, false);
  }

  enum class Freed { kNo, kYes, kAnnounce };
  // The warm path. Without `on`, it frees on this lane's stream, whichever that is.
  Freed TryFree(uintptr_t address, std::optional<stream::Stream> on) {
    const BiasedLock::Guard guard(lock);
    Node** link = arena.Lookup(address);
    if (!warm || (on && stream != *on) || *link == nullptr || (*link)->slow) return Freed::kNo;
    if (!IsOrdinaryCall()) return Freed::kNo;
    dirty = true;
    if (!watched && meter.used != (*link)->size && arena.Cache(*link)) {
      Uncount(**link);
      return Freed::kYes;
    }
    return FreeInPlace(link) ? Freed::kAnnounce : Freed::kYes;
  }

  // These need `lock`.
  // Whether the present call follows all of the lane's earlier frees in the stream's order. It does
  // not in a graph capture, nor on the legacy stream in another thread than `thread`. Holding the
  // lock of a warm lane keeps its stream from being detached, and so from being destroyed.
  bool IsOrdinaryCall() const {
    if (stream == kLegacyStream && thread != stream::ThreadNumber()) return false;
    return !checks_captures || !timeline->MayBeCapturing(stream);
  }
  void* Commit(Node* from, uint64_t size, Account& account, bool slow) {
    return Count(arena.Carve(from, size), account, slow);
  }
  void* Count(Node* block, Account& account, bool slow) {
    const uint64_t size = block->size;
    block->account = &account;
    block->slow = slow;
    account.meter.Add(size);
    meter.Add(size);
    return reinterpret_cast<void*>(block->address);
  }
  void Uncount(const Node& block) {
    block.account->meter.used -= block.size;
    meter.used -= block.size;
  }
  // Tells whether that may have made a segment idle while the lane was watched, which it then no
  // longer is.
  bool FreeInPlace(Node** link) {
    Uncount(**link);
    if (meter.used == 0) [[unlikely]] {
      // So that a workload which is repeated starts from the same state.
      const uintptr_t address = (*link)->address;
      arena.FreeCached();
      link = arena.Lookup(address);
      emptied = true;
    }
    const Node* merged = arena.Free(link);
    return watched && MayIdleASegment(merged) && std::exchange(watched, false);
  }

  bool MayIdleASegment(const Node* free) const {
    if (!chunked) return Arena::StartsSpan(free) && Arena::EndsSpan(free);
    return Arena::StartsSpan(free) || Arena::EndsSpan(free) || free->size >= kSegmentUnit.count();
  }

  bool attached() const { return !members.empty(); }
  // Whether the stream is known to exist, so that a fence can be recorded at any time.
  bool lasting() const { return attached() || stream == kLegacyStream; }

  // These need the heap's lock, and take `lock`.
  void Cool();     // Sends every call to the heap, until the next Refresh.
  void Refresh();  // Brings `warm`, `checks_captures` and `oldest` up to date.
  bool IsDirty();
  void SetDirty(bool value);
  void SetThread(uint64_t number);
  // These take memory out of the lane: the live block at `address`, if any; every free block.
  std::optional<Range> Cut(uintptr_t address);
  std::vector<Range> TakeFreeBlocks();

  // Taken after the heap's lock, and held across no driver call but the capture check.
  BiasedLock lock;

  // Written under both locks.
  bool warm = false;            // Attached, and not faulted, recorded or in an announced capture.
  bool checks_captures = true;  // Unless all of its members skip the check.
  stream::Stream stream = CU_STREAM_PER_THREAD;  // It may be gone, unless the lane is lasting.
  stream::Timeline* timeline = nullptr;
  // For a per-thread stream, its thread. For the legacy stream, the one thread that has made all
  // the frees since the last fence, or zero. See Heap::ClaimForThisThread.
  uint64_t thread = 0;
  Account* oldest = nullptr;
  bool chunked = false;  // Its spans lie in chunks, and merge where they touch.

  // Guarded by `lock`.
  bool dirty = false;  // Some free block is not covered by `mark`.
  bool watched = false;
  bool emptied = false;  // It has been without a live block since it last grew.
  Meter meter;
  Arena arena;

  // Guarded by the heap's lock.
  bool recorded = false;  // The heap records a trace, so every call must reach it.
  Mark mark;
  std::vector<Account*> members;
  std::shared_ptr<GraphHold> capture;  // Between BeginCapture and EndCapture.
  // Freed memory that waits for the lane's next fence, because a capture forbade recording one.
  std::vector<std::shared_ptr<KeptPiece>> deferred;
  absl::Status fault;
  bool robbed = false;      // Another stream has taken its idle memory since it last missed.
  int comebacks = 0;        // How often it has missed after that.
  bool has_guests = false;  // It holds blocks that were allocated elsewhere and freed here.
};

}  // namespace mb::heap
