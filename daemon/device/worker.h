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
#include "daemon/device/call_watch.h"
#include "daemon/device/device.h"
#include "daemon/device/task_queue.h"

namespace mb::device {

// How a client reaches a segment's memory. If neither is set, it takes Worker::Export.
struct Access {
  std::string ipc_handle;
  Descriptor descriptor;
};

// Owns one device's segments, and creates and releases them on a thread of its own, in order.
// It keeps the descriptors of only its latest exports, so thousands of segments take few.
// Ownership: borrows the device.
// Threads: any. Callbacks run on the worker's thread.
class Worker {
 public:
  using Done = std::function<void(const absl::Status&)>;
  // Hears of memory that no order had a use for, and that the driver failed to take back.
  using Stranded = std::function<void(const core::NewSegment&, const absl::Status&)>;

  Worker(Device& device, Stranded stranded) : device_(device), stranded_(std::move(stranded)) {}

  // Starts the device. `sampled` gets a first reading before `done` runs, unless the start fails.
  void Start(Backing usual, std::function<void(absl::StatusOr<core::DeviceSample>)> sampled,
             Done done);
  // Tries whether a started device works: it can be read, and it makes memory or is merely full.
  void Probe(Backing usual, Done done);

  // Allocates the segments, all or none. It skips those whose release has been ordered meanwhile,
  // so requests that were given up cost the driver nothing.
  void Create(std::vector<core::NewSegment> segments, Backing backing, Done done);
  // A key whose creation failed has nothing to release, which is no error. `inherited` is the
  // descriptor of an earlier daemon's memory, if any, since closing that calls into the driver.
  void Release(ChargeId key, Descriptor inherited, Done done);
  // NotFound if the memory has been released by then.
  void Export(ChargeId key, std::function<void(absl::StatusOr<Descriptor>)> done);

  // An order is about to come.
  void Expect() { queue_.Expect(); }

  std::optional<Access> Find(ChargeId key) const;

  // The calls into the driver that are under way: for an order, and for a sample.
  std::array<CallWatch::Call, 2> Calls() const { return {orders_.Look(), readings_.Look()}; }

  // Reads the device, on the caller's thread, and leaves the daemon's segments out. One that is
  // created or released meanwhile counts as the daemon's, and one that the driver failed to release
  // no longer does. Such a race hides nothing that the process list or the last calm reading shows.
  absl::StatusOr<core::DeviceSample> Sample() const;

 private:
  struct Segment {
    Memory memory;
    Bytes size;
  };

  bool IsUnwanted(ChargeId key) const;
  absl::Status CreateOne(ChargeId key, Bytes size, Backing backing);
  absl::StatusOr<Descriptor> ExportOne(ChargeId key);
  absl::Status ReleaseOne(ChargeId key);
  // Releases a segment that the core has no charge for.
  absl::Status Discard(const core::NewSegment& segment);
  absl::Status ProbeOnce(Backing usual);

  Device& device_;
  const Stranded stranded_;
  CallWatch orders_;
  mutable CallWatch readings_;
  // A probe that fails and cannot release its memory either strands that. Each time this happens,
  // twice as many of the next probes only repeat its error, so that little is lost in all.
  absl::Status stranding_error_;
  uint64_t probes_to_skip_ = 0;
  uint64_t next_skip_ = 1;
  mutable std::mutex mutex_;  // Never held across a driver call.
  std::unordered_map<ChargeId, Segment> segments_;
  std::unordered_set<ChargeId> unwanted_;  // Not made, and with a release in the queue.
  std::deque<ChargeId> exported_;          // Oldest first. Some may have been released.
  // Running totals, which may wrap: raised before an allocation, and after a release.
  std::atomic<uint64_t> bytes_begun_ = 0;
  std::atomic<uint64_t> bytes_ended_ = 0;
  // Raised before and after each driver call, so it is odd during one.
  std::atomic<uint64_t> steps_ = 0;
  // What the last reading that no driver call overlapped had beyond the other processes.
  mutable std::atomic<Bytes> unlisted_;
  TaskQueue queue_{1};
};

}  // namespace mb::device
