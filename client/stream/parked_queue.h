#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "client/stream/gate.h"
#include "client/stream/timeline.h"
#include "common/base/bytes.h"

namespace mb::stream {

// Something that must stay alive while work uses it. To drop it is to release `owner`, whose
// destructor may park, sweep and drain.
struct Payload {
  std::shared_ptr<void> owner;
  Bytes bytes;  // For the counters only.
  // Dropping it may block, as closing an IPC handle does. Such a payload is dropped only on the
  // background thread, or by Collect or Drain.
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

// One client's payloads that wait for work to finish, with a background thread that drops them.
// Ownership: a cheap handle; copies share the queue. Destroying the last one never blocks and may
// happen inside a payload's destructor: the thread goes on until nothing is left, then ends.
// Threads: any. Gates are asked, and payloads dropped, with no lock held.
// Invariant: a payload is dropped only once its work is proved finished. In a forked child every
// call does nothing and payloads are abandoned; once the process exits, the thread drops no more.
class ParkedQueue {
 public:
  // Starts the thread, which sleeps while nothing is parked.
  ParkedQueue();

  // Keeps `payload` until `gate` has passed; a null gate has. Never blocks and never drops.
  void Park(std::shared_ptr<Gate> gate, Payload payload) const;

  // Keeps `payload` until the work queued on `stream` so far has finished or, if the stream is
  // capturing, for as long as the graph lives. Never blocks and never drops. If no fence can be
  // recorded the payload is leaked, and the error says why.
  absl::Status ParkAfter(const std::shared_ptr<Timeline>& timeline, Stream stream,
                         Payload payload) const;

  // Keeps `payload` until `graph` and its executables are destroyed; only then does it count as
  // parked. If the driver refuses, the payload is leaked.
  absl::Status GiveToGraph(Timeline& timeline, Graph graph, Payload payload) const;

  // Gives `payload` up for good, counts it, and says so on stderr.
  void Leak(Payload payload, std::string_view why) const;

  // Drops the payloads whose gates have passed, other than those that block, and returns how many.
  // Never blocks, so it skips a payload that another thread is looking at. One whose gate cannot be
  // asked stays parked.
  size_t Sweep() const;

  // Sweeps the payloads that block too, and waits for those that other threads are dropping, but
  // for no gate. Returns whether any payload left the queue meanwhile.
  bool Collect() const;

  // Waits for everything parked so far, and for what dropping that parks; returns how many payloads
  // this call dropped. One whose wait fails is leaked, and one that waits for a capture to end
  // stays parked. Not for use inside a CUDA host callback.
  size_t Drain() const;

  // Whether the caller is the destructor of a payload that some queue is dropping.
  static bool InsideDrop();

  size_t Pending() const;
  ParkedCounters Counters() const;

 private:
  friend class Submission;
  class State;

  void CountSubmission(int change) const;

  std::shared_ptr<State> state_;  // Its deleter only lets the thread end.
};

}  // namespace mb::stream
