#include "daemon/device/host_device.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "common/base/text.h"

namespace mb::device {
namespace {

class HostDevice final : public Device {
 public:
  using Device::Device;

  absl::Status Start(Backing /*default_backing*/) override { return absl::OkStatus(); }

  // Both backings are a memfd here. They differ in what clients do with one.
  absl::StatusOr<Memory> Allocate(Bytes size, Backing /*backing*/) override {
    UniqueFd file(memfd_create("membroker-segment", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    // Without the seals a client could grow its segment past its charge, or shrink it under the
    // next client that gets it from the pool.
    if (!file || ftruncate(file.get(), static_cast<off_t>(size.count())) != 0 ||
        fcntl(file.get(), F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
      return ErrnoError(errno, "the daemon cannot create a host segment");
    }
    return Memory{.descriptor = std::make_shared<UniqueFd>(std::move(file))};
  }

  // The pages go back once the last descriptor and mapping of them are gone.
  absl::Status Release(Memory /*memory*/) override { return absl::OkStatus(); }

  absl::StatusOr<MemoryReading> Read() override {
    return absl::FailedPreconditionError("a host device has no memory outside the broker");
  }
};

}  // namespace

Devices MakeHostDevices(const std::vector<Bytes>& sizes) {
  Devices devices;
  for (const Bytes size : sizes) {
    devices.push_back(
        std::make_unique<HostDevice>(DeviceInfo{.uuid = "HOST-" + std::to_string(devices.size()),
                                                .name = "host memory",
                                                .backend = Backend::kHost,
                                                .total = size,
                                                .default_budget = size}));
  }
  return devices;
}

}  // namespace mb::device
