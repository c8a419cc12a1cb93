#pragma once

#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "client/heap/pool.h"
#include "client/stream/timeline.h"

namespace mb::heap {

// A freed block that waits for one or two graphs to be destroyed, for a lane's next fence, or both.
// Each of those has a reference to it, and the last one lets it go.
struct KeptPiece {
  Piece piece;
  // No fence covers the work that its stream had before the capture began.
  bool unfenced = false;
};

// The freed memory that belongs to one captured graph. Guarded by the heap's lock.
struct GraphHold {
  // The temporaries that the calling thread's `stream` has freed in this capture. Each replay runs
  // that stream's work in the same order, so it may use them again.
  Pool& ReusableOn(stream::Stream stream) {
    const bool own = stream == CU_STREAM_PER_THREAD;
    return reusable[{stream, own ? std::this_thread::get_id() : std::thread::id()}];
  }

  std::map<std::pair<stream::Stream, std::thread::id>, Pool> reusable;
  std::vector<std::shared_ptr<KeptPiece>> kept;
  // Covers what an attached stream really ran before the capture ended.
  Marks settled;
  bool unsettled = false;  // No such fence could be recorded.
  bool abandoned = false;  // Its stream was detached in mid-capture.
  bool used = false;
  bool released = false;
};

}  // namespace mb::heap
