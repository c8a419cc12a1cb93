#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "common/base/ids.h"
#include "daemon/device/device.h"
#include "daemon/device/driver_call_tracker.h"
#include "daemon/device/task_queue.h"

// The thread that allocates and frees one device's memory, so that the daemon's event loop does not
// wait for the driver.
namespace mb::device {

// What a client needs to map a segment. If neither member is set, Worker::Export() must make a
// descriptor first.
struct SegmentHandle {
  std::string ipc_handle;
  Descriptor descriptor;
};

// Owns one device's segments, and makes the driver calls that create, export and release them. The
// calls run on a thread of its own, in the order requested. It keeps the descriptors of only its
// latest exports, so thousands of segments take few descriptors.
// Ownership: borrows the device.
// Threads: any. Callbacks run on the worker's thread.
class Worker {
 public:
  using Done = std::function<void(const absl::Status&)>;
  // Called for a segment that the core has no charge for, such as a probe's, when the driver fails
  // to release it.
  using StrandedHandler = std::function<void(const core::NewSegment&, const absl::Status&)>;

  Worker(Device& device, StrandedHandler on_stranded)
      : device_(device), on_stranded_(std::move(on_stranded)) {}

  // Starts the device. `sampled` gets a first reading before `done` runs, unless the start fails.
  void Start(Backing default_backing,
             std::function<void(absl::StatusOr<core::DeviceSample>)> sampled, Done done);
  // Checks that a started device works: its memory use can be read, and it allocates memory, is
  // merely full, or is in a compute mode that rules out the backing.
  void Probe(Backing default_backing, Done done);

  // Allocates the segments, all or none. It skips those for which Release() has been called
  // meanwhile, so requests that were given up cost the driver nothing.
  void Create(std::vector<core::NewSegment> segments, Backing backing, Done done);
  // Releases the segment under `key`. If its creation failed there is nothing to release, which is
  // no error. `inherited` is the descriptor of an earlier daemon's memory, if any; it is closed
  // here because closing it calls into the driver.
  void Release(ChargeId key, Descriptor inherited, Done done);
  // Gives `done` a descriptor for the segment, or NotFound if it has been released by then.
  void Export(ChargeId key, std::function<void(absl::StatusOr<Descriptor>)> done);

  // Keeps the thread spinning briefly, because a request is about to come.
  void ExpectWork() { queue_.ExpectWork(); }

  std::optional<SegmentHandle> Find(ChargeId key) const;

  // The driver calls that are under way: the worker thread's, and that of Sample().
  std::array<DriverCallTracker::CurrentCall, 2> CurrentCalls() const {
    return {worker_calls_.Current(), sampler_calls_.Current()};
  }

  // Reads the device's memory use, on the caller's thread, and subtracts the daemon's segments. A
  // segment that is created or released during the reading counts as the daemon's, and one that the
  // driver failed to release no longer does. Such a race hides no memory that the process list
  // shows, or that the last reading without a race showed.
  absl::StatusOr<core::DeviceSample> Sample() const;

 private:
  struct Segment {
    Memory memory;
    Bytes size;
  };

  bool IsCancelled(ChargeId key) const;
  absl::Status CreateOne(ChargeId key, Bytes size, Backing backing);
  absl::StatusOr<Descriptor> ExportOne(ChargeId key);
  absl::Status ReleaseOne(ChargeId key);
  // Releases a segment that the core has no charge for.
  absl::Status Discard(const core::NewSegment& segment);
  absl::Status ProbeOnce(Backing default_backing);

  Device& device_;
  const StrandedHandler on_stranded_;
  DriverCallTracker worker_calls_;
  mutable DriverCallTracker sampler_calls_;
  // A probe that fails and cannot release its memory either leaks that memory. Each time this
  // happens, twice as many of the next probes only repeat its error, so that little is lost in all.
  absl::Status stranding_error_;
  uint64_t probes_to_skip_ = 0;
  uint64_t next_skip_ = 1;
  mutable std::mutex mutex_;  // Never held across a driver call.
  std::unordered_map<ChargeId, Segment> segments_;
  std::unordered_set<ChargeId> cancelled_;  // Not allocated, and with a release in the queue.
  std::deque<ChargeId> exported_;           // Oldest first. Some may have been released.
  // Running totals, which may wrap: raised before an allocation, and after a release.
  std::atomic<uint64_t> bytes_begun_ = 0;
  std::atomic<uint64_t> bytes_ended_ = 0;
  // Raised before and after each driver call, so it is odd during one.
  std::atomic<uint64_t> call_sequence_ = 0;
  // The memory in use beyond the daemon's segments and the other listed processes, at the last
  // reading that no driver call overlapped. It counts the daemon's context even if there was none.
  mutable std::atomic<Bytes> unlisted_;
  TaskQueue queue_{1};
};

}  // namespace mb::device
