#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection/connection.h"
#include "client/memory/mapper.h"
#include "common/base/backing.h"
#include "common/base/ids.h"

// A client's table of the daemon's devices, and which CUDA device of this process each one is.
namespace mb::memory {

// What a segment is for, which decides its backing under BackingPolicy::kAuto.
enum class SegmentPurpose { kBuffer, kHeap, kSharedBuffer };

// The daemon's devices as this process sees them. It translates between the process's CUDA ordinals
// and the daemon's indexes, by UUID, and owns each device's Mapper. The driver is loaded only to
// match an ordinal with a UUID, and a context is retained only by Open. Thread-safe.
class Devices {
 public:
  Devices(std::shared_ptr<connection::Connection> connection, const v1::AttachResponse& attached);

  size_t count() const { return slots_.size(); }
  const v1::Device& info(DeviceIndex index) const { return slots_[index].info; }
  // The backing that this process asks for: by the daemon's policy, or vmm where ipc cannot work.
  Backing backing(DeviceIndex index, SegmentPurpose purpose) const;

  // The device that the public API's `device` argument names.
  absl::StatusOr<DeviceIndex> Resolve(int device) const;
  absl::StatusOr<DeviceIndex> FindUuid(const std::string& uuid) const;
  // The device's CUDA ordinal in this process, or an error with its UUID if the process cannot see
  // it.
  absl::StatusOr<int> OrdinalOf(DeviceIndex index) const;
  // The devices that this process can see. An error if there are none.
  absl::StatusOr<std::vector<DeviceIndex>> Visible() const;

  // The device's mapper, which the first call makes. It lasts as long as this object.
  absl::StatusOr<Mapper*> Open(DeviceIndex index);

 private:
  struct Slot {
    v1::Device info;
    std::mutex mutex;
    std::unique_ptr<Mapper> mapper;
  };

  bool on_host() const;
  absl::StatusOr<DeviceIndex> CheckIndex(int index) const;

  const std::shared_ptr<connection::Connection> connection_;
  const uint32_t daemon_pid_;
  const bool has_daemons_pid_;
  std::vector<Slot> slots_;
};

}  // namespace mb::memory
