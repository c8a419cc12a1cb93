#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "client/heap/address_plan.h"
#include "client/heap/graph_hold.h"
#include "client/heap/lane_table.h"
#include "client/heap/pool.h"
#include "client/heap/segment_source.h"
#include "client/stream/parked_queue.h"
#include "client/stream/process.h"
#include "client/stream/timeline.h"
#include "client/trace/writer.h"

namespace mb::heap {

class Recording;

struct HeapSettings {
  std::shared_ptr<SegmentSource> source;
  std::shared_ptr<stream::Timeline> timeline;
  stream::ParkedQueue parked;
  DomainKind kind = DomainKind::kQuery;  // Decides whether messages say "member" or "scope".
  // Whether giving a segment back may wait for running kernels.
  bool release_blocks = true;
  // The addresses to reserve for chunks. More are reserved if they run short, and fewer if the
  // process's AddressBudget is low.
  Bytes address_range = GiB(128);
  // The least that a large block grows the heap by while there is room. Zero leaves it to the heap.
  Bytes least_growth;
};

// The heap's calls to its source.
struct Traffic {
  uint64_t growth_requests = 0;
  uint64_t growths = 0;
  uint64_t releases = 0;
  uint64_t moves = 0;  // The times that it mapped idle chunks somewhere else.
};

// A stream-ordered allocator over segments. Each byte of a segment is in one place: a stream's
// lane, the pool between the lanes, a graph's hold, or quarantine. On the vmm backing the segments
// are chunks in an address range of the heap's own, and a block may lie across several.
// Invariant: a segment is unmapped only when all of it is in the pool, and its fences have passed.
// Ownership: made by std::make_shared. Close it when done; members, graphs and parked segments keep
// the object alive after that.
// Threads: any. The Try methods take only one lane's lock. Everything else takes the heap's, which
// is never held while waiting for the source or for a fence.
class Heap final : public Reclaimable, public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(HeapSettings settings);

  // The warm path. Null or false means that the full call is needed.
  void* TryAllocate(uint64_t bytes, stream::Stream stream) {
    stream = Canonical(stream);
    Lane* lane = origin_.inherited() ? nullptr : lanes_.GuessAttached(stream);
    return lane != nullptr ? lane->TryAllocate(bytes, stream, nullptr) : nullptr;
  }
  bool TryFree(void* block, stream::Stream stream) {
    stream = Canonical(stream);
    return TryFreeIn(lanes_.GuessAttached(stream), block, stream);
  }
  bool TryFree(void* block) {
    return TryFreeIn(lanes_.GuessOwner(reinterpret_cast<uintptr_t>(block)), block, std::nullopt);
  }

  // Counts against the oldest member attached to `stream`, if any. Zero bytes give null.
  absl::StatusOr<void*> Allocate(uint64_t bytes, stream::Stream stream, Duration wait = {});
  // Without a stream, frees on the block's own, which must be attached. Accepts null.
  absl::Status Free(void* block, std::optional<stream::Stream> stream = std::nullopt);

  // Writes every allocation and free to a trace file, at the cost of the warm path. Stopping
  // reports any error in writing, and does nothing if there is no recording.
  absl::Status StartRecording(const std::string& path,
                              trace::IfTaken if_taken = trace::IfTaken::kReplace);
  absl::Status StopRecording();

  // Frees every block and sends every segment back behind its fences. Later calls fail.
  void Close();

  Bytes Trim(Bytes wanted, bool wait) override;
  void WatchIdle(std::function<void()> wake) override;
  HeapReport Report() const override;
  Traffic traffic() const;

 private:
  friend class Member;
  class Request;
  using Lock = std::unique_lock<std::mutex>;

  // Where a call on some stream takes effect.
  struct Target {
    stream::Stream stream = nullptr;
    Lane* lane = nullptr;  // Null only for an unattached stream in a capture.
    std::shared_ptr<GraphHold> capture;
    bool paused = false;  // A capture forbids fences on the stream.
    bool failed = false;  // The stream's capture was not announced, and has been invalidated.
  };

  bool TryFreeIn(Lane* lane, void* block, std::optional<stream::Stream> stream) {
    if (lane == nullptr || origin_.inherited()) return false;
    const Lane::Freed freed = lane->TryFree(reinterpret_cast<uintptr_t>(block), stream);
    if (freed == Lane::Freed::kAnnounce) [[unlikely]] {
      LockAndAnnounce();
    }
    return freed != Lane::Freed::kNo;
  }

  // The rest need the heap's lock unless they say otherwise. One that is handed the Lock may let go
  // of it meanwhile.

  // heap.cc: streams, members and figures.
  absl::StatusOr<Lock> Enter() const;  // Takes the lock, if the heap can be used.
  absl::StatusOr<Target> Resolve(stream::Stream stream);
  absl::StatusOr<Lane*> OpenLane(stream::Stream stream);
  bool CanFence(Lane& lane);
  bool RecordFence(Lane& lane);
  void FenceIfDirty(Lane& lane);
  bool ClaimForThisThread(Lane& lane);
  void Fault(Lane& lane, const absl::Status& why);
  absl::Status Attach(const std::shared_ptr<Account>& account,
                      std::optional<stream::Stream> stream);
  void Detach(Account& account);
  void RouteCalls();
  PoolUsage Usage() const;
  static MemberReport ReportOn(const Account& account);

  // request.cc. Takes the lock itself.
  absl::StatusOr<void*> AllocateSlow(uint64_t bytes, stream::Stream stream, Account* account,
                                     Duration wait);

  // free.cc.
  absl::Status FreeSlow(uintptr_t address, std::optional<stream::Stream> stream);
  bool FreeFrom(Lane& owner, uintptr_t address, const Target& target);
  void Receive(Lane& lane, Range range);
  void Evacuate(Lane& lane);

  // graphs.cc.
  absl::Status BeginCapture(Lane& lane);
  absl::Status EndCapture(Lane& lane, stream::Graph graph);
  void AbandonCapture(Lane& lane);
  std::shared_ptr<GraphHold> HoldFor(const stream::Capture& capture);
  absl::Status Entrust(const std::shared_ptr<GraphHold>& hold, stream::Graph graph);
  void TaintLostHolds();
  stream::Payload ClaimOf(std::shared_ptr<GraphHold> hold);
  void ReleaseGraph(GraphHold& hold);
  std::shared_ptr<GraphHold> TakeBirth(uintptr_t address);
  bool MayBeCapturing();
  void Keep(Piece piece, const std::shared_ptr<GraphHold>& birth, const Target& target);
  void LetGo(const std::shared_ptr<KeptPiece>& kept);

  // deferred_fences.cc: what has to wait until a capture has ended.
  void Defer(Lane& lane, const std::vector<Range>& ranges);
  void ReleaseDeferred(Lane& lane, bool fenced);
  void SettleDeferred();
  bool DriverReportsCapture() const;
  void ResumeAfterCaptures();
  void Resume();  // Takes the lock itself.

  // gather.cc: from lanes to the pool, or to quarantine.
  std::vector<Holding*> HoldingsOf(Range range);
  Piece PieceOf(Range range, Marks marks = {});
  bool Gather(Lane& lane, const std::function<void(Arena&, std::vector<Range>&)>& take);
  bool GatherIdle(Lane& lane, std::optional<Kind> kind = std::nullopt);
  bool GatherAll(Lane& lane);
  void ToPool(Lane& lane, const std::vector<Range>& ranges);
  void Quarantine(Range range);
  void Strand(Range range);

  // mapping.cc: segments arrive, and leave.
  void Hold(Segment segment, Kind kind);
  absl::StatusOr<uintptr_t> OpenGround(uint64_t size);
  absl::Status MapChunks(Lock& lock, std::vector<Segment> chunks, uintptr_t at, Kind kind);
  std::vector<Segment> Withdraw(Lock& lock, const std::vector<Holding*>& holdings);
  Bytes Surrender(Lock& lock, const std::vector<Segment>& unmapped, ReturnTo to = ReturnTo::kPool);
  Bytes Release(Lock& lock, const std::vector<Holding*>& holdings, ReturnTo to);
  void UnreserveEmptyRanges();

  // reclaim.cc: which idle segments go back, and when.
  static std::vector<Holding*> Choose(std::vector<Holding*> idle, Bytes wanted);
  std::optional<Marks::Progress> PollIdle(Holding& holding);
  uint64_t SendOff(const std::function<bool(const Holding&)>& unwanted);
  void Dismiss(Lock& lock, const std::function<bool(const Holding&)>& unwanted);
  void AwaitReturn(Lock& lock, uint64_t bytes);
  void Follow(const std::vector<Holding*>& idle);
  void Revisit(const std::vector<uintptr_t>& bases);  // Takes the lock itself.
  Bytes TrimLocked(Lock& lock, Bytes wanted, bool wait, ReturnTo to);
  ReturnTo HomeOfUnwanted() const;
  void Rewatch();
  void Announce() const;
  void LockAndAnnounce();

  const stream::Origin origin_;
  const HeapSettings settings_;
  ChunkSpace* const space_;  // Null on the ipc backing.
  LaneTable lanes_;

  alignas(64) mutable std::mutex mutex_;
  std::condition_variable release_progress_;
  bool closed_ = false;
  uint64_t fences_ = 0;
  std::map<uintptr_t, Holding> holdings_;
  AddressPlan plan_;
  Pool pool_;
  std::vector<std::shared_ptr<Account>> accounts_;
  Account unlimited_;  // For blocks of no member.
  // The captures that were detected, by their ids, for as long as their graphs exist.
  std::map<uint64_t, std::shared_ptr<GraphHold>> captures_;
  bool resume_parked_ = false;  // A parked payload will call Resume.
  // The live blocks that were allocated during a capture.
  std::unordered_map<uintptr_t, std::shared_ptr<GraphHold>> births_;
  int abandoned_captures_ = 0;  // Their streams were detached, and their graphs still exist.
  std::vector<std::shared_ptr<GraphHold>> lost_holds_;  // No graph will ever release them.
  std::function<void()> wake_;
  std::shared_ptr<Recording> recording_;

  Meter reserved_;
  uint64_t level_ = 0;  // The most that was reserved since the last trim.
  int encores_ = 0;     // The times since then that a lane has run empty, and then grown the heap.
  mutable uint64_t peak_used_ = 0;
  uint64_t graph_bytes_ = 0;
  uint64_t quarantined_ = 0;
  uint64_t releasing_ = 0;  // Bytes that are on their way back now, and that have been so far.
  uint64_t released_ = 0;
  uint64_t unmaps_ = 0;   // Calls of the source's Unmap that have begun.
  int surrendering_ = 0;  // Threads inside its Release.
  Traffic traffic_;
};

}  // namespace mb::heap
