#pragma once

#include <cstdint>
#include <span>

// The steps of an allocation trace, and the loop that replays them. This header needs only the
// standard library, so that benchmarks of other allocators can include it.
namespace mb::trace {

// An allocation or a free.
struct Step {
  uint64_t bytes = 0;  // The block's size, in its allocation and in its free.
  uint32_t slot = 0;   // The block's index among the live blocks. It is reused after the free.
  uint32_t stream : 31 = 0;
  uint32_t frees : 1 = 0;
};

// Runs `steps` on an allocator that has `void* Allocate(bytes, stream)` and `Free(block, bytes,
// stream)`, where `stream` is the stream's number in the trace. `blocks` is an array of
// Trace::slots pointers. `next` is set to each step as it starts, so after an exception it is the
// step that failed.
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
