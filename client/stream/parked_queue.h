#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "client/stream/gate.h"
#include "client/stream/stream_backend.h"
#include "common/base/bytes.h"

// Defers frees until the GPU work that uses the memory has finished. To park an object is to leave
// it in a ParkedQueue, which keeps it alive until then.
namespace mb::stream {

// An object that must stay alive while asynchronous work uses it. To drop a payload is to release
// `owner`, whose destructor may itself call Park, Sweep and Drain.
struct Payload {
  std::shared_ptr<void> owner;
  Bytes bytes;  // For the counters only.
  // Dropping the payload may block, as closing an IPC handle does. Sweep leaves such a payload to
  // the background thread, SweepIncludingBlocking or Drain.
  bool blocks = false;
};

// See ClientReport in proto/membroker/v1/usage.proto.
struct ParkedCounters {
  uint64_t parked = 0;
  Bytes parked_bytes;
  uint64_t leaked = 0;
  Bytes leaked_bytes;
  uint64_t submissions = 0;
};

// A client's queue of deferred frees. Each payload is parked behind a Gate, and a background thread
// drops it once that gate has passed.
// Ownership: a cheap handle; copies share the queue. Destroying the last handle never blocks, and
// may happen inside a payload's destructor: the thread goes on until nothing is left, then ends.
// Threads: any. Gates are polled, and payloads dropped, with no lock held.
// Invariant: a payload is dropped only once its work is proved finished. In a forked child every
// call does nothing and payloads are abandoned. Once the process begins to exit, the thread drops
// no more.
class ParkedQueue {
 public:
  // Starts the thread, which sleeps while nothing is parked.
  ParkedQueue();

  // Keeps `payload` until `gate` has passed. A null gate counts as passed. Never blocks, and never
  // drops a payload itself.
  void Park(std::shared_ptr<Gate> gate, Payload payload) const;

  // Keeps `payload` until the work queued on `stream` so far has finished or, if the stream is
  // capturing, for as long as the graph lives. Never blocks and never drops. If no fence can be
  // recorded the payload is leaked, and the error says why.
  absl::Status ParkAfter(const std::shared_ptr<StreamBackend>& stream_backend, Stream stream,
                         Payload payload) const;

  // Keeps `payload` until `graph` and its executables are destroyed; only then does it count as
  // parked. If the driver refuses, the payload is leaked.
  absl::Status RetainForGraph(StreamBackend& stream_backend, Graph graph, Payload payload) const;

  // Keeps `payload` alive for good, counts it as leaked, and prints `why` on stderr.
  void Leak(Payload payload, std::string_view why) const;

  // Drops the payloads whose gates have passed, other than those that block, and returns how many.
  // Never blocks, so it skips a payload that another thread is looking at. One whose gate cannot be
  // asked stays parked.
  size_t Sweep() const;

  // Like Sweep, but also drops the payloads that block, and waits for those that other threads are
  // dropping. It waits for no gate. Returns whether any payload left the queue meanwhile.
  bool SweepIncludingBlocking() const;

  // Waits for everything parked so far, and for what dropping that parks; returns how many payloads
  // this call dropped. One whose wait fails is leaked, and one that waits for a capture to end
  // stays parked. Not for use inside a CUDA host callback.
  size_t Drain() const;

  // Whether the caller is the destructor of a payload that some queue is dropping.
  static bool InsideDrop();

  // How many payloads are parked.
  size_t Pending() const;
  ParkedCounters Counters() const;

 private:
  friend class Submission;
  class State;

  void CountSubmission(int change) const;

  std::shared_ptr<State> state_;  // Its deleter only lets the thread end.
};

}  // namespace mb::stream
