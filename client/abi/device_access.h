#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/heap/segment_source.h"
#include "client/stream/parked_queue.h"
#include "client/stream/stream_backend.h"
#include "common/events/event.h"
#include "membroker/base.h"

// Takes from a client's or a buffer's C handle the parts that heap.cc and stream.cc work with. A
// null handle is InvalidArgument.
namespace mb::abi {

// One device of one client. `source` keeps the client attached.
struct DeviceAccess {
  std::shared_ptr<heap::SegmentSource> source;
  std::shared_ptr<stream::StreamBackend> stream_backend;
  stream::ParkedQueue parked;
  DeviceIndex index = 0;
  DomainKind kind = DomainKind::kQuery;
};

// `device` is the public API's argument. On a GPU this retains the primary context.
absl::StatusOr<DeviceAccess> OpenDevice(membroker_client* client, int device);

// The client's one queue of frees that wait for GPU work to finish.
absl::StatusOr<stream::ParkedQueue> ParkedQueueOf(membroker_client* client);

// Has the client trim `heap` under pressure and report it, until it expires. The client locks the
// pointer while it calls the heap, so the heap may be destroyed on a thread of the library's.
absl::Status RegisterHeap(membroker_client* client, DeviceIndex index,
                          std::weak_ptr<heap::Reclaimable> heap);

// A new reference to the buffer. Whoever drops it vouches that the work it covered has finished.
absl::StatusOr<stream::Payload> RetainBuffer(membroker_buffer* buffer);

}  // namespace mb::abi
