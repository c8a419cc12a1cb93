#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "daemon/server/peers/process_table.h"
#include "daemon/server/peers/resource_quota.h"

// Identifies the process behind each new connection, and applies the quotas on connections.
namespace mb::server {

// A connection that is past a quota stays open for this long, so that the peer can learn why.
inline constexpr Duration kRefusedConnectionLifetime = std::chrono::seconds(1);

// Decides whether a new connection may stay, on either of the daemon's sockets. Without blocking,
// it identifies the peer, starts watching its process, and counts both the connection and the
// process against the peer's ResourceQuota.
// Ownership: borrows the process table.
// Threads: only the event loop's.
class PeerAdmission {
 public:
  struct Result {
    core::Peer peer;  // The user and the groups are still numbers.
    std::shared_ptr<ResourceQuota> quota;
    QuotaLease lease;
    // Not OK if the peer cannot become a client. OutOfRange means that it is past a quota, and that
    // the connection must be closed after kRefusedConnectionLifetime.
    absl::Status admission_error;
  };

  PeerAdmission(ProcessTable& processes, std::optional<gid_t> admin_group);

  // `listener_domain` is empty for the main socket. With `out_of_descriptors` the peer is refused
  // as if it were past a quota. After an error, close the connection at once.
  absl::StatusOr<Result> Admit(int socket, const std::string& listener_domain,
                               bool out_of_descriptors);
  void OnDeath(core::ProcessId process) { watched_.erase(process); }

  void set_admin_group(std::optional<gid_t> group) { admin_group_ = group; }
  // Whether an admitted peer has become an operator since, or has ceased to be one.
  bool HaveRightsChanged(const core::Peer& peer) const;

 private:
  absl::Status WatchProcess(int socket, Result& admitted);

  ProcessTable& processes_;
  std::optional<gid_t> admin_group_;
  ResourceQuotas quotas_;
  std::unordered_map<core::ProcessId, QuotaLease> watched_;
};

}  // namespace mb::server
