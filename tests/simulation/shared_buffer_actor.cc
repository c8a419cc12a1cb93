#include "tests/simulation/shared_buffer_actor.h"

#include <string>

namespace mb::core {

bool SharedBufferActor::Act(Random& random, Broker& broker, const Peer& peer, ClientId client,
                            RequestId id, const std::function<CallId(const OpenRequest&)>& open,
                            const GrantedCharge& fresh) {
  const Caller caller{peer.process, client};
  if (fills() && Raw(fresh.id) != 0 && !random.OneIn(8)) {
    const SharedUseId claim = claims_.back();
    const SealRequest seal{claim,           fresh.id,       0, fresh.size, {}, random.OneIn(2),
                           random.OneIn(2), random.OneIn(4)};
    if (broker.SealShared(caller, seal).ok()) {
      claims_.pop_back();
      holds_.push_back(claim);
      return true;
    }
  }
  const std::string name(1, static_cast<char>('a' + random.Below(6)));
  const uint64_t roll = random.Below(20);
  std::vector<SharedUseId>& uses = roll == 0 ? claims_ : holds_;
  if (roll < 10 && !uses.empty()) {
    broker.CloseShared(caller, {id, uses.back()}).IgnoreError();
    uses.pop_back();
  } else if (roll == 10) {
    broker.RemoveShared(peer, {name, {}, client, id}).IgnoreError();
  } else if (roll == 11) {
    broker.Cancel(last_call_);
  } else if (roll == 12) {
    broker.CloseShared(caller, {.id = id, .undo = last_request_.id}).IgnoreError();
  } else {
    // Else it repeats a request whose reply was lost.
    if (roll != 13) {
      last_request_ = {id, name, static_cast<SharedMode>(random.Between(1, 3)),
                       std::chrono::milliseconds(random.OneIn(3) ? 0 : random.Below(20000))};
      if (last_request_.mode == SharedMode::kOpen && random.OneIn(2)) {
        last_request_.owner = random.Below(2);
      }
    }
    last_call_ = open(last_request_);
  }
  return false;
}

void SharedBufferActor::OnOpened(const Opened& opened) {
  std::vector<SharedUseId>& uses = opened.sealed ? holds_ : claims_;
  std::erase(uses, opened.use);
  uses.push_back(opened.use);
}

}  // namespace mb::core
