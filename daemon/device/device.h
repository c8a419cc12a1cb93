#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/backing.h"
#include "common/base/bytes.h"
#include "common/os/unique_fd.h"
#include "daemon/core/api/messages.h"

// The interface through which the daemon gets memory from a device. cuda_device.h implements it for
// GPUs, and host_device.h with host memory.

namespace mb::device {

// The numbers equal those of the wire API.
enum class Backend : uint32_t { kCuda = 1, kHost };

struct DeviceInfo {
  std::string uuid;
  std::string name;
  Backend backend = Backend::kCuda;
  Bytes total;
  Bytes default_budget;
  Bytes context;        // What a process's CUDA context takes, outside the broker.
  Bytes driver_margin;  // Free memory that is never granted.
  // Other programs can take the device's memory, so the daemon reads its use regularly.
  bool sampled = false;
  bool has_vmm = true;
  bool integrated = false;  // A GPU that uses the host's memory.
};

// A file descriptor for a segment's memory. The replies that are about to send it share ownership.
using Descriptor = std::shared_ptr<const UniqueFd>;

// The memory behind one segment. A client reaches it by `ipc_handle`, else by a descriptor.
struct Memory {
  uint64_t handle = 0;  // The backend's own handle, such as a device pointer.
  std::string ipc_handle;
  Descriptor descriptor;  // Null until the memory has been exported.
  Backing backing = Backing::kVmm;
};

// A device's memory use as the driver reports it, the daemon's segments included.
struct MemoryReading {
  std::optional<Bytes> free;                // Nothing if there is no way to find out.
  std::vector<core::ProcessUse> processes;  // Empty if the driver will not tell.
  bool has_context = true;  // The daemon has a CUDA context, so `processes` must list it.
};

// Whether a GPU's compute mode lets the daemon have a CUDA context beside those of programs.
// Outside the default mode, the daemon's context would be the only one.
enum class ContextRule {
  kAllowed,
  kForbidden,
  // The mode changed while the daemon had a context, which lasts until its ipc segments are gone.
  kForbiddenButHeld,
};

// One GPU, or a stand-in for one. Whatever is still allocated at exit goes back with the process,
// which leaves the mappings of clients intact.
// Threads: after Start(), one thread may allocate and release while another reads.
class Device {
 public:
  explicit Device(DeviceInfo info) : info_(std::move(info)) {}
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }

  // Prepares the device to serve `default_backing`, for example by creating a CUDA context. Until
  // then, only info() may be used. After a failure it may be called again.
  virtual absl::Status Start(Backing default_backing) = 0;
  // Returns zeroed memory. ResourceExhausted means that the driver has no more, and
  // FailedPrecondition that the compute mode rules out `backing`.
  virtual absl::StatusOr<Memory> Allocate(Bytes size, Backing backing) = 0;
  // Sets the `ipc_handle` of new memory, if its backing has one. After a failure the memory must
  // still be released.
  virtual absl::Status CreateIpcHandle(Memory& /*memory*/) { return absl::OkStatus(); }
  // A new descriptor for memory that came with neither an IPC handle nor a descriptor.
  virtual absl::StatusOr<UniqueFd> Export(uint64_t /*handle*/) {
    return absl::FailedPreconditionError("this device has nothing to export");
  }
  virtual absl::Status Release(Memory memory) = 0;
  virtual absl::StatusOr<MemoryReading> Read() = 0;
  // As of the latest reading. It makes no driver call, and any thread may ask.
  virtual ContextRule context_rule() const { return ContextRule::kAllowed; }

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
