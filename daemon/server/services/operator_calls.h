#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "common/base/text.h"
#include "daemon/base/log.h"
#include "daemon/core/api/messages.h"

// The permission check and the audit log entry of the calls that only operators may make.
namespace mb::server {

inline absl::Status CheckOperator(const core::Peer& peer, const char* action) {
  if (peer.admin) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "user %s may not %s; only root, the daemon's user and the members of its admin_group may",
      Quote(peer.user), action));
}

inline void LogChange(const core::Peer& peer, const char* verb, const std::string& domain) {
  LogInfo(absl::StrFormat("%s (uid %d, pid %d) %s domain %s", peer.user, peer.uid, peer.pid, verb,
                          Quote(domain)));
}

}  // namespace mb::server
