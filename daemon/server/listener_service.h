#pragma once

#include "daemon/server/call.h"
#include "daemon/server/listeners.h"
#include "membroker/v1/admin.pb.h"
#include "proto/convert.h"

namespace mb::server {

// The Admin service's calls about listeners.
// Ownership: borrows its constructor's arguments.
// Threads: the loop's.
class ListenerService {
 public:
  ListenerService(Listeners& listeners, state::Store& store)
      : listeners_(listeners), store_(store) {}

  void AddTo(Routes& routes);

 private:
  absl::Status Add(const CallPtr&, const v1::AddListenerRequest&);
  absl::Status List(const Identity&, const v1::ListListenersRequest&, v1::ListListenersResponse&);
  absl::Status Remove(const CallPtr&, const v1::RemoveListenerRequest&);

  Listeners& listeners_;
  state::Store& store_;
};

}  // namespace mb::server
