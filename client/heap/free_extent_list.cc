#include "client/heap/free_extent_list.h"

#include <algorithm>
#include <utility>

namespace mb::heap {

void FreeExtentList::Add(FreeExtent extent) {
  const auto absorb = [&](Extents::iterator at) {
    const FreeExtent neighbour = Remove(at);
    if (neighbour.range.size > extent.range.size) extent.kind = neighbour.kind;
    extent.range.address = std::min(extent.range.address, neighbour.range.address);
    extent.range.size += neighbour.range.size;
    extent.fences.Add(neighbour.fences);
  };
  const auto after = by_address_.find(extent.range.end());
  if (after != by_address_.end() && after->second.segment_base == extent.segment_base) {
    absorb(after);
  }
  if (auto before = by_address_.lower_bound(extent.range.address); before != by_address_.begin()) {
    const FreeExtent& other = (--before)->second;
    if (other.segment_base == extent.segment_base && other.range.end() == extent.range.address) {
      absorb(before);
    }
  }
  by_size_.insert(KeyOf(extent));
  const uintptr_t address = extent.range.address;
  by_address_.emplace(address, std::move(extent));
}

FreeExtent FreeExtentList::Remove(Extents::iterator at) {
  FreeExtent extent = std::move(by_address_.extract(at).mapped());
  by_size_.erase(KeyOf(extent));
  return extent;
}

std::optional<FreeExtent> FreeExtentList::Take(BlockKind kind, uint64_t size,
                                               const std::function<bool(FreeExtent&)>& accept) {
  for (auto key = by_size_.lower_bound({kind, size, 0});
       key != by_size_.end() && std::get<BlockKind>(*key) == kind; ++key) {
    const auto at = by_address_.find(std::get<2>(*key));
    if (accept(at->second)) return Remove(at);
  }
  return std::nullopt;
}

std::vector<FreeExtent> FreeExtentList::TakeIf(const std::function<bool(FreeExtent&)>& accept) {
  std::vector<FreeExtent> extents;
  for (auto next = by_address_.begin(); next != by_address_.end();) {
    if (const auto at = next++; accept(at->second)) extents.push_back(Remove(at));
  }
  return extents;
}

FreeExtentList::Extents::iterator FreeExtentList::FirstEndingAfter(uintptr_t address) {
  const auto above = by_address_.upper_bound(address);
  const bool within =
      above != by_address_.begin() && std::prev(above)->second.range.end() > address;
  return within ? std::prev(above) : above;
}

FreeExtent* FreeExtentList::At(uintptr_t address) {
  const auto at = FirstEndingAfter(address);
  return at != by_address_.end() && at->first <= address ? &at->second : nullptr;
}

bool FreeExtentList::HasRoom(uint64_t size) const {
  const auto of_kind = [&](BlockKind kind) {
    const auto key = by_size_.lower_bound({kind, size, 0});
    return key != by_size_.end() && std::get<BlockKind>(*key) == kind;
  };
  return of_kind(BlockKind::kSmall) || of_kind(BlockKind::kLarge);
}

void FreeExtentList::SplitOffTail(FreeExtent& extent, uint64_t size) {
  if (extent.range.size <= size) return;
  Add({{extent.range.address + size, extent.range.size - size},
       extent.kind,
       extent.segment_base,
       extent.fences});
  extent.range.size = size;
}

std::vector<Range> FreeExtentList::TakeAllOf(const MappedSegment& mapped) {
  const Range whole = mapped.range();
  std::vector<Range> taken;
  for (auto at = FirstEndingAfter(whole.address);
       at != by_address_.end() && at->first < whole.end(); at = FirstEndingAfter(whole.address)) {
    FreeExtent extent = Remove(at);
    taken.push_back(Overlap(extent.range, whole));
    SplitOffTail(extent, whole.end() - extent.range.address);
    extent.range.size = taken.back().address - extent.range.address;
    if (extent.range.size != 0) Add(std::move(extent));
  }
  return taken;
}

std::optional<FenceSet> FreeExtentList::FencesIfIdle(const MappedSegment& mapped) {
  const Range whole = mapped.range();
  FenceSet fences;
  uint64_t idle = mapped.unfenced_bytes;
  for (auto at = FirstEndingAfter(whole.address);
       at != by_address_.end() && at->first < whole.end(); ++at) {
    idle += Overlap(at->second.range, whole).size;
    fences.Add(at->second.fences);
  }
  return idle == mapped.size() ? std::optional(std::move(fences)) : std::nullopt;
}

}  // namespace mb::heap
