#pragma once

#include <deque>
#include <unordered_map>
#include <utility>

#include "daemon/core/broker.h"
#include "daemon/server/devices/buffer_descriptors.h"
#include "daemon/server/devices/device_set.h"
#include "daemon/server/rpc/call.h"
#include "daemon/server/runtime/event_loop.h"
#include "proto/convert_shared.h"

namespace mb::server {

// The handlers of the SharedBuffers gRPC service, through which clients publish GPU memory under a
// name and open it. It translates requests for the core, and the core's answers back.
// Ownership: borrows its constructor's arguments.
// Threads: only the event loop's.
class SharedBufferService {
 public:
  SharedBufferService(EventLoop& loop, core::Broker& broker, const DeviceSet& devices,
                      BufferDescriptors& descriptors)
      : loop_(loop), broker_(broker), devices_(devices), descriptors_(descriptors) {}

  void AddTo(Routes& routes);

  // Implements core::Effects::Reply(). Returns false if the call is another service's.
  bool Reply(core::CallId id, const core::Answer& answer);

 private:
  struct Opening {
    CallPtr call;
    core::Caller caller;
  };

  absl::Status Open(const CallPtr&, const v1::OpenSharedRequest&);
  absl::Status Seal(const Identity&, const v1::SealSharedRequest&, v1::SealSharedResponse&);
  absl::Status Close(const Identity&, const v1::CloseSharedRequest&, v1::CloseSharedResponse&);
  absl::Status Remove(const Identity&, const v1::RemoveSharedRequest&, v1::RemoveSharedResponse&);
  absl::Status List(const Identity&, const v1::ListSharedRequest&, v1::ListSharedResponse&);

  void SendOpened(const Opening& opening, const core::Opened& opened);
  void SendNextLarge();
  v1::SealedBuffer Describe(const core::Sealed& sealed) const;

  EventLoop& loop_;
  core::Broker& broker_;
  const DeviceSet& devices_;
  BufferDescriptors& descriptors_;
  std::unordered_map<core::CallId, Opening> opening_;
  // A seal can answer hundreds of calls with megabytes each, so those go out one at a time.
  std::deque<std::pair<Opening, core::Opened>> large_replies_;
};

}  // namespace mb::server
