#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/abi/boundary.h"
#include "client/memory/buffer.h"
#include "client/memory/client.h"

// The definitions of the opaque C handles that several files of the ABI look into.

struct membroker_client {
  std::shared_ptr<mb::memory::Client> client;
};

struct membroker_buffer {
  mb::memory::Buffer buffer;
};

namespace mb::abi {

// The daemon's index for the public API's `device` argument.
inline absl::StatusOr<DeviceIndex> IndexOf(const membroker_client* client, int device) {
  MB_REQUIRE(client);
  return client->client->devices().Resolve(device);
}

// Calls `last_act(*handle)` and then destroys `handle`. It does neither if `handle` is null, or in
// a forked child.
template <typename Handle, typename Act>
membroker_status EndHandle(Handle* handle, const Act& last_act) {
  if (handle == nullptr) return MEMBROKER_OK;
  return Guard([&] { return last_act(*std::unique_ptr<Handle>(handle)); });
}

}  // namespace mb::abi
