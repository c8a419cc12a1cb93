#include "daemon/server/doorman.h"

#include <sys/resource.h>

#include <cerrno>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/server/accounts.h"

namespace mb::server {
namespace {

uint64_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

}  // namespace

Doorman::Doorman(ProcessTable& processes, std::optional<gid_t> admin_group)
    : processes_(processes), admin_group_(admin_group), allotments_(DescriptorLimit()) {}

absl::StatusOr<Doorman::Visitor> Doorman::Admit(int socket, const std::string& bound, bool scarce) {
  Visitor visitor;
  MB_ASSIGN_OR_RETURN(visitor.peer, ReadCredentials(socket));
  visitor.peer.bound = bound;
  visitor.peer.admin = IsOperator(visitor.peer, admin_group_);
  visitor.allotment = allotments_.Of(visitor.peer);
  if (scarce) {
    visitor.unwatched = absl::OutOfRangeError(
        ErrnoError(EMFILE, "the daemon cannot take another client").message());
  } else {
    visitor.unwatched = Watch(socket, visitor);
  }
  if (absl::IsOutOfRange(visitor.unwatched)) {
    visitor.place = visitor.allotment->TakeRefusal();
    if (!visitor.place) return visitor.unwatched;
  }
  return visitor;
}

bool Doorman::IsOutdated(const core::Peer& peer) const {
  return peer.admin != IsOperator(peer, admin_group_);
}

absl::Status Doorman::Watch(int socket, Visitor& visitor) {
  MB_ASSIGN_OR_RETURN(visitor.place, visitor.allotment->Take(Resource::kConnections));
  // A process keeps a descriptor of the daemon's until it dies, with or without a connection.
  const absl::StatusOr<Lease> watching = visitor.allotment->Take(Resource::kProcesses);
  if (!watching.ok() && !processes_.Follows(static_cast<pid_t>(visitor.peer.pid))) {
    return watching.status();
  }
  MB_ASSIGN_OR_RETURN(visitor.peer.process, processes_.Identify(socket));
  if (watching.ok()) watched_.try_emplace(visitor.peer.process, *watching);
  return absl::OkStatus();
}

}  // namespace mb::server
