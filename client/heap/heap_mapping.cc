// The part of Heap that reserves addresses, maps and unmaps segments, and hands them back to the
// source. The heap's lock is released while it maps, unmaps or hands back.

#include <algorithm>
#include <utility>

#include "client/heap/addresses/address_budget.h"
#include "client/heap/heap.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

constexpr Bytes kMinSpareAddresses = MiB(64);

std::byte* Pointer(uintptr_t address) { return reinterpret_cast<std::byte*>(address); }

}  // namespace

void Heap::AddSegment(Segment segment, BlockKind kind) {
  MappedSegment& mapped = segments_[reinterpret_cast<uintptr_t>(segment.base)];
  mapped = {.segment = segment, .kind = kind};
}

// Where a new run of chunks can start. If no hole is large enough, it reserves another range.
absl::StatusOr<uintptr_t> Heap::FindOrReserveRunStart(uint64_t size) {
  if (const std::optional<uintptr_t> start = address_map_.FindRunStart(size)) return *start;
  const Bytes least(AddressMap::RangeSizeFor(size));
  // A modest range grows with the heap, so that a heap that gets no others still has few of them.
  const Bytes modest = least + std::max(Bytes(reserved_.used / 4), kMinSpareAddresses);
  AddressBudget& budget = AddressBudget::OfProcess();
  const Bytes ample = std::max(modest, budget.NextRangeAllowance(AddressBudget::ProcessLimit()));
  absl::Status failure;
  // Where an ample range fails, the largest that would succeed is all that the program has left.
  for (const Bytes wish : {ample, modest, least}) {
    const Bytes range =
        std::max(least, RoundUp(std::min(wish, settings_.address_range), kSegmentUnit));
    const absl::StatusOr<std::byte*> base = chunk_space_->Reserve(range);
    if (base.ok()) {
      budget.Reserved(range);
      address_map_.AddRange({reinterpret_cast<uintptr_t>(*base), range.count()});
      return reinterpret_cast<uintptr_t>(*base);
    }
    failure = base.status();
  }
  return failure;
}

// Maps chunks into a hole, and adds them to the central list. If that fails, they go back to the
// source.
absl::Status Heap::MapChunks(Lock& lock, std::vector<Segment> chunks, uintptr_t at,
                             BlockKind kind) {
  const Range run{at, TotalSize(chunks)};
  address_map_.MarkMapped(run);
  lock.unlock();
  absl::Status status = chunk_space_->Map(Pointer(at), chunks);
  lock.lock();
  if (!status.ok()) {
    address_map_.MarkUnmapped(run);
    ReturnToSource(lock, chunks);
    return status;
  }
  for (Segment& chunk : chunks) {
    chunk.base = Pointer(std::exchange(at, at + chunk.size.count()));
    AddSegment(chunk, kind);
  }
  central_list_.Add(ExtentOf(run));
  return absl::OkStatus();
}

// Maps the chunks of `runs` a second time, back to back, and returns where. The heap can do
// without, so a failure is no error. It keeps the lock, since the chunks must not go meanwhile.
std::optional<uintptr_t> Heap::MapAlias(const std::vector<Range>& runs) {
  std::vector<MappedSegment*> members;
  std::vector<Segment> chunks;
  for (const Range& run : runs) {
    for (MappedSegment* mapped : SegmentsOverlapping(run)) {
      members.push_back(mapped);
      chunks.push_back(mapped->segment);
    }
  }
  const Bytes size(TotalSize(chunks));
  AddressBudget& budget = AddressBudget::OfProcess();
  if (size > budget.NextRangeAllowance(AddressBudget::ProcessLimit())) return std::nullopt;
  const absl::StatusOr<std::byte*> base = chunk_space_->Reserve(size);
  if (!base.ok()) return std::nullopt;
  budget.Reserved(size);
  const Range range{reinterpret_cast<uintptr_t>(*base), size.count()};
  if (!chunk_space_->Map(*base, chunks).ok()) {
    Unreserve(range);
    return std::nullopt;
  }
  uintptr_t at = range.address;
  for (MappedSegment* mapped : members) {
    mapped->aliases.push_back(std::exchange(at, at + mapped->size()));
  }
  aliases_.Add(range, runs, chunks.size());
  return range.address;
}

// `aliases` are second mappings of chunks that are idle, and whose work has finished.
absl::Status Heap::UnmapAliases(Lock& lock, const std::vector<Range>& aliases) {
  for (const Range& alias : aliases) {
    lock.unlock();
    absl::Status status = settings_.source->Unmap(Pointer(alias.address), Bytes(alias.size));
    lock.lock();
    if (!status.ok()) return status;
    if (const std::optional<Range> empty = aliases_.OnUnmapped(alias.address)) Unreserve(*empty);
  }
  return absl::OkStatus();
}

// Unmaps idle segments whose fences have passed, and returns them. They still count as reserved.
// One that cannot be unmapped safely is leaked instead.
std::vector<Segment> Heap::UnmapSegments(Lock& lock, const std::vector<MappedSegment*>& segments) {
  struct Run {
    Range range;
    bool unfenced = false;
    std::vector<Segment> segments;
    std::vector<Range> aliases;
  };
  std::vector<MappedSegment*> sorted = segments;
  std::sort(sorted.begin(), sorted.end(),
            [](const MappedSegment* a, const MappedSegment* b) { return a->base() < b->base(); });
  std::vector<Run> runs;
  for (const MappedSegment* mapped : sorted) {
    const bool unfenced = mapped->unfenced && chunk_space_ != nullptr;
    if (chunk_space_ == nullptr || runs.empty() || runs.back().range.end() != mapped->base() ||
        runs.back().unfenced != unfenced) {
      runs.push_back({{mapped->base()}, unfenced});
    }
    runs.back().range.size += mapped->size();
    runs.back().segments.push_back(mapped->segment);
    runs.back().segments.back().base = nullptr;
    for (const uintptr_t alias : mapped->aliases) {
      aliases_.Retire(alias);
      runs.back().aliases.push_back({alias, mapped->size()});
    }
    quarantined_bytes_ -= mapped->unfenced_bytes;
    central_list_.TakeAllOf(*mapped);
    segments_.erase(mapped->base());
  }

  std::vector<Segment> unmapped;
  std::optional<absl::Status> awaited;
  for (const Run& run : runs) {
    ++unmaps_started_;
    release_progress_.notify_all();
    lock.unlock();
    if (run.unfenced && !awaited) awaited = chunk_space_->AwaitDevice();
    absl::Status status = run.unfenced ? *awaited : absl::OkStatus();
    if (status.ok() && !run.aliases.empty()) {
      lock.lock();
      status = UnmapAliases(lock, run.aliases);
      lock.unlock();
    }
    const Bytes size(run.range.size);
    if (status.ok()) status = settings_.source->Unmap(Pointer(run.range.address), size);
    if (!status.ok()) settings_.parked.Leak({settings_.source, size}, status.ToString());
    lock.lock();
    if (!status.ok()) {
      reserved_.used -= run.range.size;
      continue;
    }
    if (chunk_space_ != nullptr) address_map_.MarkUnmapped(run.range);
    unmapped.insert(unmapped.end(), run.segments.begin(), run.segments.end());
  }
  return unmapped;
}

// Hands back segments that are not mapped, and returns their bytes, or zero if the source fails.
// The heap forgets them either way.
Bytes Heap::ReturnToSource(Lock& lock, const std::vector<Segment>& unmapped, ReturnTo to) {
  ++source_calls_.releases;
  const uint64_t size = TotalSize(unmapped);
  bytes_awaiting_source_ += size;
  release_progress_.notify_all();
  lock.unlock();
  const absl::Status status = settings_.source->Release(unmapped, to);
  lock.lock();
  bytes_awaiting_source_ -= size;
  reserved_.used -= size;
  UnreserveEmptyRanges();
  return Bytes(status.ok() ? size : 0);
}

// Unmaps idle segments whose fences have passed, and hands them back to the source.
Bytes Heap::ReleaseSegments(Lock& lock, const std::vector<MappedSegment*>& segments, ReturnTo to) {
  if (segments.empty()) return {};
  uint64_t bytes = 0;
  for (const MappedSegment* mapped : segments) bytes += mapped->size();
  outgoing_bytes_ += bytes;
  const Bytes released = ReturnToSource(lock, UnmapSegments(lock, segments), to);
  outgoing_bytes_ -= bytes;
  released_bytes_ += bytes;
  release_progress_.notify_all();
  return released;
}

void Heap::UnreserveEmptyRanges() {
  for (const Range& range : address_map_.TakeEmptyRanges(closed_ ? 0 : 1)) Unreserve(range);
}

// A range that cannot be given up costs only addresses.
void Heap::Unreserve(Range range) {
  const Bytes size(range.size);
  if (chunk_space_->Unreserve(Pointer(range.address), size).ok()) {
    AddressBudget::OfProcess().Unreserved(size);
  }
}

}  // namespace mb::heap
