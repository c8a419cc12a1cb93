#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/heap/segment_source.h"
#include "client/stream/parked_queue.h"
#include "common/base/ids.h"
#include "membroker/v1/usage.pb.h"
#include "proto/convert.h"

namespace mb::memory {

// The memory that a client can give back to the daemon without the application's help: the idle
// segments of its heaps, and its parked frees: those that wait in its ParkedQueue for GPU work to
// finish.
// Threads: any. No lock is held while a heap or the parked queue is called.
class IdleMemory {
 public:
  explicit IdleMemory(size_t devices) : begun_(devices), freed_(devices) {}

  void AddHeap(DeviceIndex device, std::weak_ptr<heap::Reclaimable> heap);
  // The queue and its thread are made on first use.
  stream::ParkedQueue parked();

  // Runs `send`, which gives `bytes` back to the daemon, and counts them.
  absl::Status CountFree(DeviceIndex device, Bytes bytes, absl::FunctionRef<absl::Status()> send);
  // A running total of what the client has given back on a device, by whatever means.
  uint64_t freed(DeviceIndex device) const { return freed_[device]; }
  // A mark for FreedSince that leaves out the frees under way. The daemon may have counted those
  // before it asked for more, and would then wait for ever for what the client took to be paid.
  uint64_t MarkAfterBegunFrees(DeviceIndex device) const { return begun_[device]; }
  // `mark` is such a mark, or an earlier value of freed().
  Bytes FreedSince(DeviceIndex device, uint64_t mark) const {
    return Bytes(freed(device)) - Bytes(mark);
  }

  // Frees what is parked behind finished work. Returns whether there was any.
  bool Collect();
  // Collects, then trims heaps until `wanted` bytes have gone back. Waits for no fence.
  void GiveIdle(DeviceIndex device, Bytes wanted);
  // Drains what is parked and empties the heaps, waiting for their work.
  void GiveAll(DeviceIndex device);

  // See Reclaimable::WatchIdle. Applies to the heaps that exist now.
  void WatchIdle(DeviceIndex device, const std::function<void()>& wake);

  // The figures of the heaps and the parked queue, for `membroker status`.
  v1::ClientReport Report();

 private:
  struct Entry {
    DeviceIndex device;
    std::weak_ptr<heap::Reclaimable> heap;
  };

  std::vector<std::shared_ptr<heap::Reclaimable>> HeapsOn(DeviceIndex device);
  std::optional<stream::ParkedQueue> ParkedIfAny();

  std::vector<std::atomic<uint64_t>> begun_;  // As `freed_`, with the frees under way.
  std::vector<std::atomic<uint64_t>> freed_;
  std::mutex mutex_;
  std::vector<Entry> heaps_;
  std::optional<stream::ParkedQueue> parked_;
};

}  // namespace mb::memory
