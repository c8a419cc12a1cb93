#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/backing.h"
#include "common/base/bytes.h"
#include "common/os/unique_fd.h"
#include "daemon/core/messages.h"

namespace mb::device {

// The numbers equal those of the wire API.
enum class Backend : uint32_t { kCuda = 1, kHost };

struct DeviceInfo {
  std::string uuid;
  std::string name;
  Backend backend = Backend::kCuda;
  Bytes total;
  Bytes default_budget;
  Bytes context;         // What a process's context takes outside the broker.
  bool sampled = false;  // Others can take the device's memory, so it is worth reading.
  bool has_vmm = true;
};

// Shared with the answers that are about to send it.
using Descriptor = std::shared_ptr<const UniqueFd>;

// The memory behind one segment. A client reaches it by `ipc_handle`, else by a descriptor.
struct Memory {
  uint64_t handle = 0;  // The backend's own name for it.
  std::string ipc_handle;
  Descriptor descriptor;  // Null if it must be exported first.
  Backing backing = Backing::kVmm;
};

// What the driver says about a device, the daemon's segments included.
struct Reading {
  Bytes free;
  std::vector<core::ProcessUse> processes;  // Empty if the driver will not tell.
  bool has_context = true;                  // The daemon has one, so `processes` must list it.
};

// One device. Whatever is still allocated at exit goes back with the process, which leaves the
// mappings of clients intact.
// Threads: after Start(), one thread may allocate and release while another reads.
class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }

  // Takes what the daemon itself needs of the device to serve its `usual` backing. Until then, it
  // is only described. After a failure it may be called again.
  virtual absl::Status Start(Backing usual) = 0;
  // Zeroed memory. ResourceExhausted means that the driver has no more.
  virtual absl::StatusOr<Memory> Allocate(Bytes size, Backing backing) = 0;
  // Gives new memory its IPC handle, if it is to have one. After a failure it must still be
  // released.
  virtual absl::Status Name(Memory& /*memory*/) { return absl::OkStatus(); }
  // A new descriptor for memory that came with neither an IPC handle nor a descriptor.
  virtual absl::StatusOr<UniqueFd> Export(uint64_t /*handle*/) {
    return absl::FailedPreconditionError("this device has nothing to export");
  }
  virtual absl::Status Release(Memory memory) = 0;
  virtual absl::StatusOr<Reading> Read() = 0;

 private:
  DeviceInfo info_;
};

using Devices = std::vector<std::unique_ptr<Device>>;

inline std::vector<DeviceInfo> Describe(const Devices& devices) {
  std::vector<DeviceInfo> described;
  described.reserve(devices.size());
  for (const auto& device : devices) described.push_back(device->info());
  return described;
}

}  // namespace mb::device
