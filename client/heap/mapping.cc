// How segments enter and leave the heap's addresses. Mapping and unmapping let go of the lock.

#include <algorithm>
#include <utility>

#include "client/heap/address_budget.h"
#include "client/heap/heap.h"
#include "common/base/status_macros.h"

namespace mb::heap {
namespace {

constexpr Bytes kLeastSpareAddresses = MiB(64);

std::byte* Pointer(uintptr_t address) { return reinterpret_cast<std::byte*>(address); }

}  // namespace

void Heap::Hold(Segment segment, Kind kind) {
  Holding& holding = holdings_[reinterpret_cast<uintptr_t>(segment.base)];
  holding = {.segment = segment, .kind = kind};
}

// Where a new run of chunks can start. If no hole is large enough, it reserves another range.
absl::StatusOr<uintptr_t> Heap::OpenGround(uint64_t size) {
  if (const std::optional<uintptr_t> ground = plan_.OpenGround(size)) return *ground;
  const Bytes least(AddressPlan::RangeFor(size));
  // A modest range grows with the heap, so that a heap that gets no others still has few of them.
  const Bytes modest = least + std::max(Bytes(reserved_.used / 4), kLeastSpareAddresses);
  AddressBudget& budget = AddressBudget::OfProcess();
  const Bytes ample = std::max(modest, budget.Share(AddressBudget::ProcessLimit()));
  absl::Status failure;
  // Where an ample range fails, the largest that would succeed is all that the program has left.
  for (const Bytes wish : {ample, modest, least}) {
    const Bytes range =
        std::max(least, RoundUp(std::min(wish, settings_.address_range), kSegmentUnit));
    const absl::StatusOr<std::byte*> base = space_->Reserve(range);
    if (base.ok()) {
      budget.Reserved(range);
      plan_.AddRange({reinterpret_cast<uintptr_t>(*base), range.count()});
      return reinterpret_cast<uintptr_t>(*base);
    }
    failure = base.status();
  }
  return failure;
}

// Maps chunks into a hole, and adds them to the pool. If that fails, they go back to the source.
absl::Status Heap::MapChunks(Lock& lock, std::vector<Segment> chunks, uintptr_t at, Kind kind) {
  const Range run{at, TotalOf(chunks)};
  plan_.Fill(run);
  lock.unlock();
  absl::Status status = space_->Map(Pointer(at), chunks);
  lock.lock();
  if (!status.ok()) {
    plan_.Vacate(run);
    Surrender(lock, chunks);
    return status;
  }
  for (Segment& chunk : chunks) {
    chunk.base = Pointer(std::exchange(at, at + chunk.size.count()));
    Hold(chunk, kind);
  }
  pool_.Add(PieceOf(run));
  return absl::OkStatus();
}

// Unmaps idle segments whose fences have passed, and returns them. They still count as reserved.
// One that cannot be unmapped safely is leaked instead.
std::vector<Segment> Heap::Withdraw(Lock& lock, const std::vector<Holding*>& holdings) {
  struct Run {
    Range range;
    bool unfenced = false;
    std::vector<Segment> segments;
  };
  std::vector<Holding*> sorted = holdings;
  std::sort(sorted.begin(), sorted.end(),
            [](const Holding* a, const Holding* b) { return a->base() < b->base(); });
  std::vector<Run> runs;
  for (const Holding* holding : sorted) {
    const bool unfenced = holding->unfenced && space_ != nullptr;
    if (space_ == nullptr || runs.empty() || runs.back().range.end() != holding->base() ||
        runs.back().unfenced != unfenced) {
      runs.push_back({{holding->base()}, unfenced});
    }
    runs.back().range.size += holding->size();
    runs.back().segments.push_back(holding->segment);
    runs.back().segments.back().base = nullptr;
    quarantined_ -= holding->stranded;
    pool_.TakeAllOf(*holding);
    holdings_.erase(holding->base());
  }

  std::vector<Segment> unmapped;
  std::optional<absl::Status> awaited;
  for (const Run& run : runs) {
    ++unmaps_;
    release_progress_.notify_all();
    lock.unlock();
    if (run.unfenced && !awaited) awaited = space_->AwaitDevice();
    absl::Status status = run.unfenced ? *awaited : absl::OkStatus();
    const Bytes size(run.range.size);
    if (status.ok()) status = settings_.source->Unmap(Pointer(run.range.address), size);
    if (!status.ok()) settings_.parked.Leak({settings_.source, size}, status.ToString());
    lock.lock();
    if (!status.ok()) {
      reserved_.used -= run.range.size;
      continue;
    }
    if (space_ != nullptr) plan_.Vacate(run.range);
    unmapped.insert(unmapped.end(), run.segments.begin(), run.segments.end());
  }
  return unmapped;
}

// The heap forgets the segments even if the source fails.
Bytes Heap::Surrender(Lock& lock, const std::vector<Segment>& unmapped, ReturnTo to) {
  ++traffic_.releases;
  ++surrendering_;
  release_progress_.notify_all();
  lock.unlock();
  const absl::Status status = settings_.source->Release(unmapped, to);
  lock.lock();
  --surrendering_;
  reserved_.used -= TotalOf(unmapped);
  UnreserveEmptyRanges();
  return Bytes(status.ok() ? TotalOf(unmapped) : 0);
}

Bytes Heap::Release(Lock& lock, const std::vector<Holding*>& holdings, ReturnTo to) {
  if (holdings.empty()) return {};
  uint64_t bytes = 0;
  for (const Holding* holding : holdings) bytes += holding->size();
  releasing_ += bytes;
  const Bytes given = Surrender(lock, Withdraw(lock, holdings), to);
  releasing_ -= bytes;
  released_ += bytes;
  release_progress_.notify_all();
  return given;
}

// A range that cannot be given up costs only addresses.
void Heap::UnreserveEmptyRanges() {
  for (const Range& range : plan_.TakeEmptyRanges(closed_ ? 0 : 1)) {
    const Bytes size(range.size);
    if (space_->Unreserve(Pointer(range.address), size).ok()) {
      AddressBudget::OfProcess().Unreserved(size);
    }
  }
}

}  // namespace mb::heap
