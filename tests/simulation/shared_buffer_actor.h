#pragma once

#include <functional>
#include <vector>

#include "daemon/core/broker.h"
#include "tests/daemon/core/random.h"

namespace mb::core {

// What one simulated client does with shared buffers, over a few names that all of them contend
// for.
class SharedBufferActor {
 public:
  // `open` sends an OpenShared, whose answer must come to OnOpened. `fresh` is a segment that the
  // client got with `to_share`, if it has one. Returns whether that was published.
  bool Act(Random& random, Broker& broker, const Peer& peer, ClientId client, RequestId id,
           const std::function<CallId(const OpenRequest&)>& open, const GrantedCharge& fresh);
  void OnOpened(const Opened& opened);

  bool fills() const { return !claims_.empty(); }

 private:
  std::vector<SharedUseId> claims_;
  std::vector<SharedUseId> holds_;
  OpenRequest last_request_;
  CallId last_call_{};
};

}  // namespace mb::core
