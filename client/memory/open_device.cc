#include "client/memory/open_device.h"

#include <algorithm>

#include "client/memory/reservation.h"
#include "common/base/status_macros.h"

namespace mb::memory {

absl::StatusOr<Mapper*> OpenDevice(const Client& client, DeviceIndex device, Duration& wait) {
  absl::StatusOr<Mapper*> mapper = client.devices().Open(device);
  while (absl::IsResourceExhausted(mapper.status())) {
    const Instant began = SystemClock().Now();
    MB_RETURN_IF_ERROR(AwaitRoomForContext(client, device, {.time = wait}));
    mapper = client.devices().Open(device);
    wait -= std::min(wait, SystemClock().Now() - began);
    if (wait == Duration()) break;
  }
  return mapper;
}

}  // namespace mb::memory
