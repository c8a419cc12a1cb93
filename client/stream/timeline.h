#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "client/stream/gate.h"
#include "common/cuda/driver.h"

namespace mb::stream {

using Stream = CUstream;
using Graph = CUgraph;

// A gate behind the work that was queued on a stream when the fence was recorded. It may outlive
// that stream and its timeline. Passed is FailedPrecondition if the fence was recorded in a
// capture.
class Fence : public Gate {
 public:
  // Makes the later work of `stream`, which must not be capturing, wait for this fence. Does not
  // block the caller.
  virtual absl::Status HoldBack(Stream stream) = 0;
};

struct Capture {
  enum class State {
    kNone,
    kActive,
    kInvalidated,  // The capture has failed but not ended.
    kImplicit,     // The legacy stream, unusable while a stream that it is ordered with captures.
  };
  State state = State::kNone;
  uint64_t id = 0;  // This and `graph` are set while it is active.
  Graph graph = nullptr;
};

// One device's streams and fences in this process.
// Threads: any. No call changes the caller's current context or breaks another thread's capture.
// The per-thread stream handle means the calling thread's stream.
class Timeline {
 public:
  // `context_owner` is held for as long as the timeline or one of its fences needs `context`.
  static std::shared_ptr<Timeline> ForCuda(const Driver& driver, CUcontext context,
                                           std::shared_ptr<void> context_owner = nullptr);
  // Streams are only labels, and their work has always finished.
  static std::shared_ptr<Timeline> ForHost();

  virtual ~Timeline() = default;

  // A number that no other stream ever gets, although the driver reuses handle values.
  // The driver may refuse to tell it for a capturing stream, and break the capture.
  virtual absl::StatusOr<uint64_t> Identify(Stream stream) = 0;

  virtual absl::StatusOr<Capture> CaptureOf(Stream stream) = 0;

  // One driver call, for a heap's warm path. False means that CaptureOf would give kNone; after
  // true, ask that. For the legacy stream it answers about the caller's current context.
  virtual bool MayBeCapturing(Stream stream) = 0;

  // These two must not be given a capturing stream; ask CaptureOf first.
  virtual absl::StatusOr<std::shared_ptr<Fence>> Record(Stream stream) = 0;
  // Returns at once if the stream is idle. An error means that it has faulted.
  virtual absl::Status Synchronize(Stream stream) = 0;

  // Record, for a stream on which another thread may begin a capture at any moment after CaptureOf
  // has given kNone. Null if that has happened: an event that was recorded in a capture leaves the
  // capture intact, but says nothing about the stream's earlier work.
  absl::StatusOr<std::shared_ptr<Fence>> RecordUnlessCaptured(Stream stream);

  // Calls `released(argument)` once `graph`, its clones and its executables are destroyed and their
  // launches have finished. It runs on a thread of the driver's and must make no CUDA call. After
  // an error it is never called.
  virtual absl::Status WatchGraph(Graph graph, void (*released)(void*), void* argument) = 0;
};

}  // namespace mb::stream
