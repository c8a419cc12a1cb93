#pragma once

#include "daemon/server/lifecycle/listeners.h"
#include "daemon/server/rpc/call.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

namespace mb::server {

// The Admin service's handlers that add, list and remove listeners, which are domains' own sockets
// for containers. Only operators may call them.
// Ownership: borrows its constructor's arguments.
// Threads: only the event loop's.
class ListenerService {
 public:
  ListenerService(Listeners& listeners, state::StateStore& store)
      : listeners_(listeners), store_(store) {}

  void AddTo(Routes& routes);

 private:
  absl::Status Add(const CallPtr&, const v1::AddListenerRequest&);
  absl::Status List(const Identity&, const v1::ListListenersRequest&, v1::ListListenersResponse&);
  absl::Status Remove(const CallPtr&, const v1::RemoveListenerRequest&);

  Listeners& listeners_;
  state::StateStore& store_;
};

}  // namespace mb::server
