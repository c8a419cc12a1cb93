#include "client/heap/addresses/address_map.h"

#include <algorithm>

#include "common/base/bytes.h"

namespace mb::heap {
namespace {

constexpr uint64_t kGuard = kSegmentUnit.count();

}  // namespace

uint64_t AddressMap::RangeSizeFor(uint64_t size) { return size + kGuard; }

void AddressMap::AddRange(Range range) {
  ranges_[range.address] = range.size;
  holes_[range.address] = range.size - kGuard;
}

std::vector<Range> AddressMap::TakeEmptyRanges(size_t keep) {
  std::vector<Range> empty;
  for (auto range = ranges_.begin(); range != ranges_.end() && ranges_.size() > keep;) {
    const auto hole = holes_.find(range->first);
    if (hole == holes_.end() || RangeSizeFor(hole->second) != range->second) {
      ++range;
      continue;
    }
    empty.push_back({range->first, range->second});
    holes_.erase(hole);
    range = ranges_.erase(range);
  }
  return empty;
}

void AddressMap::MarkMapped(Range part) {
  const auto hole = std::prev(holes_.upper_bound(part.address));
  const uintptr_t end = hole->first + hole->second;
  if (part.end() < end) holes_[part.end()] = end - part.end();
  hole->second = part.address - hole->first;
  if (hole->second == 0) holes_.erase(hole);
}

void AddressMap::MarkUnmapped(Range part) {
  if (const auto above = holes_.extract(part.end())) part.size += above.mapped();
  if (auto below = holes_.lower_bound(part.address); below != holes_.begin()) {
    --below;
    if (below->first + below->second == part.address) {
      below->second += part.size;
      return;
    }
  }
  holes_[part.address] = part.size;
}

std::optional<uintptr_t> AddressMap::FindRunStart(uint64_t size) const {
  const auto largest =
      std::max_element(holes_.begin(), holes_.end(),
                       [](const auto& a, const auto& b) { return a.second < b.second; });
  if (largest == holes_.end() || largest->second < size) return std::nullopt;
  if (ranges_.contains(largest->first)) return largest->first;
  return largest->first + RoundDown(Bytes((largest->second - size) / 2), kSegmentUnit).count();
}

}  // namespace mb::heap
