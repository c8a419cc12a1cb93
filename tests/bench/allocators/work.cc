#include "tests/bench/allocators/work.h"

#include <algorithm>

namespace mb::bench {

trace::Trace Excerpt(const trace::Trace& whole, uint64_t count) {
  trace::Trace part{.slots = whole.slots, .streams = whole.streams};
  const uint64_t first = (whole.allocations - std::min(count, whole.allocations)) / 2;
  std::vector<bool> chosen(whole.slots);
  uint64_t seen = 0;
  for (const trace::Step& step : whole.steps) {
    if (step.frees == 0) {
      chosen[step.slot] = seen++ >= first && part.allocations < count;
      if (chosen[step.slot]) ++part.allocations;
    }
    if (chosen[step.slot]) part.steps.push_back(step);
  }
  return part;
}

Churn::Churn(uint32_t blocks, int doublings, uint32_t stream, Pattern pattern)
    : sizes_(blocks),
      doublings_(doublings),
      stream_(stream),
      pattern_(pattern),
      choices_(pattern == Pattern::kSome ? 10'000 : blocks) {}

trace::Step Churn::Allocate(uint32_t slot) {
  const uint64_t least = uint64_t{256} << (random_() % doublings_);
  sizes_[slot] = least + random_() % least;
  return {sizes_[slot], slot, stream_, 0};
}

Steps Churn::Fill() {
  // The chosen blocks lie apart in the allocator but together in the table of pointers, whose cache
  // misses would otherwise count against the allocator.
  Steps steps;
  for (uint32_t chosen = 0; chosen < choices_; ++chosen) {
    for (uint32_t slot = chosen; slot < sizes_.size(); slot += choices_) {
      steps.push_back(Allocate(slot));
    }
  }
  return steps;
}

Steps Churn::Replace(uint32_t count) {
  Steps steps;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t slot = (pattern_ == Pattern::kOldest ? oldest_++ : random_()) % choices_;
    steps.push_back({sizes_[slot], slot, stream_, 1});
    steps.push_back(Allocate(slot));
  }
  return steps;
}

Steps Churn::Empty() const {
  Steps steps;
  for (uint32_t slot = 0; slot < sizes_.size(); ++slot) {
    steps.push_back({sizes_[slot], slot, stream_, 1});
  }
  return steps;
}

}  // namespace mb::bench
