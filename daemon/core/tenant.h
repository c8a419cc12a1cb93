#pragma once

#include <compare>
#include <cstdint>
#include <string>

#include "common/base/text.h"
#include "daemon/core/messages.h"

namespace mb::core {

// Whom the limits of one user count against. The peers of a listener share one whatever their uids,
// which a container chooses itself. Each of an operator's processes has its own, so that a broken
// one cannot lock the operator out.
struct Tenant {
  std::string bound;
  uint32_t uid = 0;
  uint32_t pid = 0;
  bool admin = false;

  bool operator==(const Tenant&) const = default;
  std::strong_ordering operator<=>(const Tenant&) const = default;
};

inline Tenant TenantOf(const Peer& peer) {
  if (!peer.bound.empty()) return {peer.bound};
  return {"", peer.uid, peer.admin ? peer.pid : 0, peer.admin};
}

// For a message about a limit.
inline std::string TenantName(const Tenant& tenant) {
  if (!tenant.bound.empty()) return "the listener of " + Quote(tenant.bound);
  return tenant.admin ? "process " + std::to_string(tenant.pid)
                      : "user " + std::to_string(tenant.uid);
}

}  // namespace mb::core
