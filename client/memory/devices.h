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

namespace mb::memory {

// What a segment is for, which decides its backing under BackingPolicy::kAuto.
enum class Purpose { kBuffer, kHeap, kSharedBuffer };

// The daemon's devices as this process sees them. The driver is loaded only to match an ordinal
// with a UUID, and a context is retained only by Open. Thread-safe.
class Devices {
 public:
  Devices(std::shared_ptr<connection::Connection> connection, const v1::AttachResponse& facts);

  size_t count() const { return slots_.size(); }
  const v1::Device& info(DeviceIndex index) const { return slots_[index].info; }
  // The backing that this process asks for: by the daemon's policy, or vmm where ipc cannot work.
  Backing backing(DeviceIndex index, Purpose purpose) const;

  // The device that the public API's `device` argument names.
  absl::StatusOr<DeviceIndex> Resolve(int device) const;
  absl::StatusOr<DeviceIndex> FindUuid(const std::string& uuid) const;
  // An error that names the UUID if this process cannot see the device.
  absl::StatusOr<int> OrdinalOf(DeviceIndex index) const;
  // Never empty.
  absl::StatusOr<std::vector<DeviceIndex>> Visible() const;

  // The mapper lasts as long as this object.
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
