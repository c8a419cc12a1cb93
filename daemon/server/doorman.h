#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "daemon/server/allotment.h"
#include "daemon/server/process_table.h"

namespace mb::server {

// A connection that cannot stay has this long to hear why.
inline constexpr Duration kRefusalTime = std::chrono::seconds(1);

// Finds out, without blocking, who has connected to either socket, and counts the connection and
// its process against their allotment.
// Ownership: borrows the table.
// Threads: the loop's.
class Doorman {
 public:
  struct Visitor {
    core::Peer peer;  // Without names yet.
    std::shared_ptr<Allotment> allotment;
    Lease place;
    // Why it cannot be a client. OutOfRange means that it cannot stay either.
    absl::Status unwatched;
  };

  Doorman(ProcessTable& processes, std::optional<gid_t> admin_group);

  // `bound` is the listener's domain, or empty. `scarce` is as in Acceptor.
  absl::StatusOr<Visitor> Admit(int socket, const std::string& bound, bool scarce);
  void OnDeath(core::ProcessId process) { watched_.erase(process); }

  void set_admin_group(std::optional<gid_t> group) { admin_group_ = group; }
  // Whether a peer that it admitted has become an operator since, or has ceased to be one.
  bool IsOutdated(const core::Peer& peer) const;

 private:
  absl::Status Watch(int socket, Visitor& visitor);

  ProcessTable& processes_;
  std::optional<gid_t> admin_group_;
  Allotments allotments_;
  std::unordered_map<core::ProcessId, Lease> watched_;
};

}  // namespace mb::server
