#include "client/abi/device_access.h"

#include <utility>

#include "client/abi/handles.h"
#include "client/memory/heap_source.h"
#include "client/memory/open_device.h"

namespace mb::abi {

absl::StatusOr<DeviceAccess> OpenDevice(membroker_client* client, int device) {
  MB_ASSIGN_OR_RETURN(const DeviceIndex index, IndexOf(client, device));
  const std::shared_ptr<memory::Client>& owner = client->client;
  Duration no_wait{};
  MB_ASSIGN_OR_RETURN(memory::Mapper * mapper, memory::OpenDevice(*owner, index, no_wait));
  return DeviceAccess{memory::MakeHeapSource(owner, index, *mapper), mapper->stream_backend(),
                      owner->Parked(), index,
                      static_cast<DomainKind>(owner->attachment()->attach_response().kind())};
}

absl::StatusOr<stream::ParkedQueue> ParkedQueueOf(membroker_client* client) {
  MB_REQUIRE(client);
  return client->client->Parked();
}

absl::Status RegisterHeap(membroker_client* client, DeviceIndex index,
                          std::weak_ptr<heap::Reclaimable> heap) {
  MB_REQUIRE(client);
  return client->client->notice_handler().AddHeap(index, std::move(heap));
}

absl::StatusOr<stream::Payload> RetainBuffer(membroker_buffer* buffer) {
  MB_REQUIRE(buffer);
  return buffer->buffer.Share().ToPayload();
}

}  // namespace mb::abi
