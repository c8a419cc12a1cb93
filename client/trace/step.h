#pragma once

#include <cstdint>
#include <span>

namespace mb::trace {

// An allocation or a free.
struct Step {
  uint64_t bytes = 0;  // The block's, also when it is freed.
  uint32_t slot = 0;   // Names the block while it is live; a later block takes the slot over.
  uint32_t stream : 31 = 0;
  uint32_t frees : 1 = 0;
};

// Gives `steps` to an allocator that has `void* Allocate(bytes, stream)` and `Free(block, bytes,
// stream)`, where `stream` is a trace's number. `blocks` has the trace's slots. `next` is the step
// under way, so after an exception it is the one that failed.
template <typename Allocator>
void Replay(std::span<const Step> steps, void** blocks, Allocator& allocator, const Step*& next) {
  for (const Step& step : steps) {
    next = &step;
    if (step.frees != 0) {
      allocator.Free(blocks[step.slot], step.bytes, step.stream);
    } else {
      blocks[step.slot] = allocator.Allocate(step.bytes, step.stream);
    }
  }
}

}  // namespace mb::trace
