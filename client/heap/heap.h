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
#include "client/heap/addresses/address_map.h"
#include "client/heap/free_extent_list.h"
#include "client/heap/graph_memory.h"
#include "client/heap/segment_source.h"
#include "client/heap/stitching/alias_table.h"
#include "client/heap/stream_cache_table.h"
#include "client/stream/parked_queue.h"
#include "client/stream/process_lifetime.h"
#include "client/stream/stream_backend.h"
#include "client/trace/writer.h"

// The heap: an allocator like cudaMallocAsync, which serves a program's allocations from large
// segments of device memory that the daemon grants.
namespace mb::heap {

class Recording;

// What a Heap is constructed from.
struct HeapSettings {
  std::shared_ptr<SegmentSource> source;
  std::shared_ptr<stream::StreamBackend> stream_backend;
  stream::ParkedQueue parked;            // Its background thread releases segments for the heap.
  DomainKind kind = DomainKind::kQuery;  // Decides whether messages say "member" or "scope".
  // Whether giving a segment back may wait for running kernels.
  bool release_blocks = true;
  // How many addresses to reserve at a time on the vmm backing. More are reserved if they run
  // short, and fewer if the process's AddressBudget is low.
  Bytes address_range = GiB(128);
  // The least that a large block grows the heap by while there is room. Zero leaves it to the heap.
  Bytes least_growth;
};

// How often a heap has used its SegmentSource.
struct SourceCallCounts {
  uint64_t growth_requests = 0;
  uint64_t growths = 0;
  uint64_t releases = 0;
  uint64_t moves = 0;  // The times that it mapped idle chunks somewhere else.
};

// A stream-ordered caching allocator of device memory. It gets large segments from a SegmentSource
// (the daemon) and carves the program's blocks from them. README.md in this folder explains the
// design and its terms.
//
// Each byte of a segment is in exactly one place: a stream's StreamCache, the central free list
// through which memory passes between streams, a graph's GraphMemory or a cache's deferred list, or
// quarantine. On the vmm backing the segments are chunks that the heap maps into address ranges of
// its own, and a block may lie across several. A stitched block is several live blocks of one
// cache, which the program reaches through an alias.
//
// Invariant: a segment is unmapped only when none of it is in use, and its fences have passed.
// Ownership: made by std::make_shared. Call Close when done; members, graphs and parked segments
// keep the object alive after that.
// Threads: any. TryAllocate and TryFree take only one StreamCache's lock. Everything else takes the
// heap's lock, which is never held while waiting for the source or for a fence.
class Heap final : public Reclaimable, public std::enable_shared_from_this<Heap> {
 public:
  explicit Heap(HeapSettings settings);

  // The warm path. It is fastest for a stream that is attached, which means that it has a Member.
  // Null or false means that the caller has to use Allocate or Free.
  void* TryAllocate(uint64_t bytes, stream::Stream stream) {
    if (fork_detector_.inherited()) return nullptr;
    stream = Canonical(stream);
    StreamCache* cache = caches_.GuessAttached(stream);
    return cache != nullptr ? cache->TryAllocate(bytes, stream, nullptr)
                            : TryAllocateUnattached(bytes, stream, nullptr);
  }
  bool TryFree(void* block, stream::Stream stream) {
    if (fork_detector_.inherited()) return false;
    stream = Canonical(stream);
    StreamCache* cache = caches_.GuessAttached(stream);
    return cache != nullptr ? TryFreeIn(cache, block, stream)
                            : TryFreeUnattached(block, stream, /*of_scope=*/false);
  }
  bool TryFree(void* block) {
    return TryFreeIn(caches_.GuessOwner(reinterpret_cast<uintptr_t>(block)), block, std::nullopt);
  }

  // Counts against the oldest member attached to `stream`, if any. `wait` is how long a request for
  // a segment may queue. Zero bytes give null.
  absl::StatusOr<void*> Allocate(uint64_t bytes, stream::Stream stream, Duration wait = {});
  // Without `stream`, frees on the stream that the block was allocated for, which must be attached.
  // Accepts null.
  absl::Status Free(void* block, std::optional<stream::Stream> stream = std::nullopt);

  // Writes every allocation and free to a trace file, and disables the warm path meanwhile.
  // StopRecording reports any error in writing, and does nothing if there is no recording.
  absl::Status StartRecording(const std::string& path,
                              trace::IfTaken if_taken = trace::IfTaken::kReplace);
  absl::Status StopRecording();

  // Frees every block, and has each segment released once its fences have passed. Later calls fail.
  void Close();

  Bytes Trim(Bytes wanted, bool wait) override;
  void WatchIdle(std::function<void()> wake) override;
  HeapReport Report() const override;
  SourceCallCounts source_calls() const;

 private:
  friend class Member;
  class SlowAllocation;
  using Lock = std::unique_lock<std::mutex>;

  // What ResolveStream has found out about the stream of a call.
  struct ResolvedStream {
    stream::Stream stream = nullptr;
    StreamCache* cache = nullptr;          // Null only for an unattached stream in a capture.
    std::shared_ptr<GraphMemory> capture;  // Set if the stream is capturing.
    bool fence_forbidden = false;          // A capture forbids recording a fence on the stream.
    bool capture_failed = false;           // A capture that was not announced has been invalidated.
  };

  bool TryFreeIn(StreamCache* cache, void* block, std::optional<stream::Stream> stream) {
    if (cache == nullptr || fork_detector_.inherited()) return false;
    const StreamCache::FreeResult freed =
        cache->TryFree(reinterpret_cast<uintptr_t>(block), stream);
    if (freed == StreamCache::FreeResult::kFreedNotifyIdle) [[unlikely]] {
      LockAndNotifyIdle();
    }
    return freed != StreamCache::FreeResult::kMiss;
  }

  // The methods below need the heap's lock unless they say otherwise. One that is handed the Lock
  // may release it for a while. They are grouped by the file that defines them, and their comments
  // are there.

  // heap.cc: streams, fences, members and reports.
  absl::StatusOr<Lock> LockIfUsable() const;  // Fails after Close, and in a forked child.
  absl::StatusOr<ResolvedStream> ResolveStream(stream::Stream stream);
  absl::StatusOr<StreamCache*> OpenCache(stream::Stream stream);
  bool CanFence(StreamCache& cache);
  bool RecordFence(StreamCache& cache);
  void FenceIfDirty(StreamCache& cache);
  bool ClaimForThisThread(StreamCache& cache);
  void MarkFaulted(StreamCache& cache, const absl::Status& why);
  absl::Status Attach(const std::shared_ptr<MemberState>& member,
                      std::optional<stream::Stream> stream);
  void Detach(MemberState& member);
  void UpdateWarmPaths();
  PoolUsage SampleUsage() const;
  static MemberReport ReportFor(const MemberState& member);

  // slow_allocation.cc. Takes the lock itself.
  absl::StatusOr<void*> AllocateSlow(uint64_t bytes, stream::Stream stream, MemberState* member,
                                     Duration wait);

  // heap_unattached.cc: the usual calls on a stream that has no member. Null or false means that
  // the slow path has to serve the call. They take the lock themselves, and only for a scope: a
  // member without a stream.
  std::optional<uint64_t> IdUnlessCapturing(stream::Stream stream) const;
  void* TryAllocateUnattached(uint64_t bytes, stream::Stream stream, MemberState* scope);
  bool TryFreeUnattached(void* block, stream::Stream stream, bool of_scope);

  // heap_free.cc: frees that miss the warm path.
  absl::Status FreeSlow(uintptr_t address, std::optional<stream::Stream> stream);
  absl::StatusOr<ResolvedStream> ResolveForFree(StreamCache& owner, stream::Stream stream);
  bool FreeFrom(StreamCache& owner, uintptr_t address, const ResolvedStream& resolved);
  void AddForeignBlock(StreamCache& cache, Range range);
  void CloseCache(StreamCache& cache);

  // heap_graphs.cc: memory that captured graphs use.
  absl::Status BeginCapture(StreamCache& cache);
  absl::Status EndCapture(StreamCache& cache, stream::Graph graph);
  void AbandonCapture(StreamCache& cache);
  std::shared_ptr<GraphMemory> GraphMemoryFor(const stream::Capture& capture);
  absl::Status TieToGraph(const std::shared_ptr<GraphMemory>& graph_memory, stream::Graph graph);
  void MarkLeakedGraphSegments();
  stream::Payload ReleasePayloadFor(std::shared_ptr<GraphMemory> graph_memory);
  void ReleaseGraph(GraphMemory& graph_memory);
  std::shared_ptr<GraphMemory> TakeAllocatingGraph(uintptr_t address);
  bool MayBeCapturing();
  void FreeToGraphs(FreeExtent extent, const std::shared_ptr<GraphMemory>& allocating_graph,
                    const ResolvedStream& resolved);
  void DropPendingFree(const std::shared_ptr<PendingFree>& pending);

  // heap_deferred_fences.cc: frees that cannot be fenced until a capture has ended.
  void DeferUntilFenced(StreamCache& cache, const std::vector<Range>& ranges);
  void ReleaseDeferred(StreamCache& cache, bool fenced);
  void ForceDeferredFrees();
  bool DriverReportsCapture() const;
  void WatchForCaptureEnd();
  void OnCapturesEnded();  // Takes the lock itself.

  // heap_flush.cc: moving free memory from stream caches to the central list, or to quarantine.
  MappedSegment& SegmentAt(uintptr_t address);
  std::vector<MappedSegment*> SegmentsOverlapping(Range range);
  FreeExtent ExtentOf(Range range, FenceSet fences = {});
  bool Flush(StreamCache& cache, const std::function<void(Arena&, std::vector<Range>&)>& take);
  bool FlushIdle(StreamCache& cache, std::optional<BlockKind> kind = std::nullopt);
  bool FlushAll(StreamCache& cache);
  void AddToCentralList(StreamCache& cache, const std::vector<Range>& ranges);
  void Quarantine(Range range);
  void QuarantineUntilRelease(Range range);

  // heap_mapping.cc: mapping and unmapping segments.
  void AddSegment(Segment segment, BlockKind kind);
  absl::StatusOr<uintptr_t> FindOrReserveRunStart(uint64_t size);
  absl::Status MapChunks(Lock& lock, std::vector<Segment> chunks, uintptr_t at, BlockKind kind);
  std::optional<uintptr_t> MapAlias(const std::vector<Range>& runs);
  absl::Status UnmapAliases(Lock& lock, const std::vector<Range>& aliases);
  void Unreserve(Range range);
  std::vector<Segment> UnmapSegments(Lock& lock, const std::vector<MappedSegment*>& segments);
  Bytes ReturnToSource(Lock& lock, const std::vector<Segment>& unmapped,
                       ReturnTo to = ReturnTo::kPool);
  Bytes ReleaseSegments(Lock& lock, const std::vector<MappedSegment*>& segments, ReturnTo to);
  void UnreserveEmptyRanges();

  // heap_reclaim.cc: which idle segments go back to the source, and when.
  static std::vector<MappedSegment*> ChooseSegments(std::vector<MappedSegment*> idle, Bytes wanted);
  std::optional<FenceSet::Progress> PollIdle(MappedSegment& mapped);
  uint64_t ScheduleRelease(const std::function<bool(const MappedSegment&)>& unwanted);
  void ReleaseUnwanted(Lock& lock, const std::function<bool(const MappedSegment&)>& unwanted);
  void AwaitRelease(Lock& lock, uint64_t bytes);
  void ParkUntilFencesPass(const std::vector<MappedSegment*>& idle);
  void OnFencesPassed(const std::vector<uintptr_t>& bases);  // Takes the lock itself.
  Bytes TrimLocked(Lock& lock, Bytes wanted, bool wait, ReturnTo to);
  ReturnTo ReleaseDestination() const;
  void RearmIdleNotifications();
  void NotifyIdle() const;
  void LockAndNotifyIdle();

  const stream::ForkDetector fork_detector_;
  const HeapSettings settings_;
  ChunkSpace* const chunk_space_;  // Null on the ipc backing.
  StreamCacheTable caches_;

  alignas(64) mutable std::mutex mutex_;
  std::condition_variable release_progress_;
  bool closed_ = false;
  uint64_t last_fence_sequence_ = 0;
  std::map<uintptr_t, MappedSegment> segments_;  // By base address.
  AddressMap address_map_;
  AliasTable aliases_;
  std::unordered_map<uintptr_t, std::vector<Range>> stitched_blocks_;  // The live ones' pieces.
  FreeExtentList central_list_;
  std::vector<std::shared_ptr<MemberState>> members_;
  // The captures that were detected, by their ids, for as long as their graphs exist.
  std::map<uint64_t, std::shared_ptr<GraphMemory>> captures_;
  bool watching_capture_end_ = false;  // A parked payload will call OnCapturesEnded.
  // The live blocks that were allocated during a capture, by address, with that capture's graph.
  std::unordered_map<uintptr_t, std::shared_ptr<GraphMemory>> captured_blocks_;
  // Graphs that still exist, and whose stream was detached in mid-capture.
  int abandoned_captures_ = 0;
  // The memory of graphs whose destruction the heap will never hear of.
  std::vector<std::shared_ptr<GraphMemory>> leaked_graphs_;
  std::function<void()> idle_callback_;  // Set by WatchIdle.
  std::shared_ptr<Recording> recording_;

  UsageCounter reserved_;         // The bytes held from the source.
  uint64_t peak_since_trim_ = 0;  // The most that was reserved since the last trim.
  // How often since the last trim a cache has had no live block, and then grown the heap again.
  int regrowths_ = 0;
  bool was_refused_ = false;  // Memory has been short, so it is worth the cost of small chunks.
  mutable uint64_t peak_used_ = 0;
  uint64_t graph_bytes_ = 0;  // Freed, but kept for a graph or until a capture ends.
  uint64_t quarantined_bytes_ = 0;
  uint64_t outgoing_bytes_ = 0;         // Segments on their way back to the source.
  uint64_t bytes_awaiting_source_ = 0;  // In calls of SegmentSource::Release now.
  uint64_t released_bytes_ = 0;         // The total that has gone back.
  uint64_t unmaps_started_ = 0;         // Calls of SegmentSource::Unmap.
  SourceCallCounts source_calls_;
};

}  // namespace mb::heap
