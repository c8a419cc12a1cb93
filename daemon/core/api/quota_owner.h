#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "common/base/text.h"
#include "daemon/core/api/messages.h"

namespace mb::core {

// The party that the per-user limits on the daemon's own resources count against. Usually that is a
// user. All peers of a listener count as one owner whatever their uids, because a container chooses
// those itself. Each of an operator's processes is an owner by itself, so that a broken one cannot
// lock the operator out.
struct QuotaOwner {
  std::string listener_domain;
  uint32_t uid = 0;
  uint32_t pid = 0;
  bool admin = false;

  bool operator==(const QuotaOwner&) const = default;
  std::strong_ordering operator<=>(const QuotaOwner&) const = default;
};

inline QuotaOwner QuotaOwnerOf(const Peer& peer) {
  if (!peer.listener_domain.empty()) return {peer.listener_domain};
  return {"", peer.uid, peer.admin ? peer.pid : 0, peer.admin};
}

// Names the owner in a message about a limit.
inline std::string QuotaOwnerName(const QuotaOwner& owner) {
  if (!owner.listener_domain.empty()) return "the listener of " + Quote(owner.listener_domain);
  return owner.admin ? "process " + std::to_string(owner.pid) : "user " + std::to_string(owner.uid);
}

}  // namespace mb::core
