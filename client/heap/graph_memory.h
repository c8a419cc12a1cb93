// Memory that the program has freed, but that a captured CUDA graph may still use. A graph writes
// to the captured addresses at every launch, so the heap must not reuse them until the graph is
// destroyed. heap_graphs.cc has the logic.

#pragma once

#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "client/heap/free_extent_list.h"
#include "client/stream/stream_backend.h"

namespace mb::heap {

// A freed block that cannot be reused yet. It waits for one or two graphs to be destroyed, for its
// stream's next fence, or both. Each GraphMemory and StreamCache that it waits for holds a
// shared_ptr to it, and Heap::DropPendingFree frees the memory when the last of them lets go.
struct PendingFree {
  FreeExtent extent;
  // No fence covers the work that its stream had before the capture began.
  bool unfenced = false;
};

// The freed memory that belongs to one captured graph, like a private pool in PyTorch's allocator.
// Guarded by the heap's lock.
struct GraphMemory {
  // The temporaries that the calling thread's `stream` has freed in this capture. Each replay runs
  // that stream's work in the same order, so it may use them again.
  FreeExtentList& ReusableOn(stream::Stream stream) {
    const bool own = stream == CU_STREAM_PER_THREAD;
    return reusable[{stream, own ? std::this_thread::get_id() : std::thread::id()}];
  }

  std::map<std::pair<stream::Stream, std::thread::id>, FreeExtentList> reusable;
  std::vector<std::shared_ptr<PendingFree>> pending_frees;
  // Covers the work that an attached stream ran outside the graph before the capture ended.
  FenceSet end_fences;
  bool end_fence_missing = false;  // No such fence could be recorded.
  bool abandoned = false;          // Its stream was detached in mid-capture.
  bool used = false;               // Some block was allocated or freed in the capture.
  bool released = false;           // The graph is gone, or its capture failed.
};

}  // namespace mb::heap
