#include "daemon/server/peers/peer_admission.h"

#include <sys/resource.h>

#include <cerrno>

#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/server/peers/peer_identity.h"

namespace mb::server {
namespace {

uint64_t DescriptorLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

}  // namespace

PeerAdmission::PeerAdmission(ProcessTable& processes, std::optional<gid_t> admin_group)
    : processes_(processes), admin_group_(admin_group), quotas_(DescriptorLimit()) {}

absl::StatusOr<PeerAdmission::Result> PeerAdmission::Admit(int socket,
                                                           const std::string& listener_domain,
                                                           bool out_of_descriptors) {
  Result admitted;
  MB_ASSIGN_OR_RETURN(admitted.peer, ReadCredentials(socket));
  admitted.peer.listener_domain = listener_domain;
  admitted.peer.admin = IsOperator(admitted.peer, admin_group_);
  admitted.quota = quotas_.Of(admitted.peer);
  if (out_of_descriptors) {
    admitted.admission_error = absl::OutOfRangeError(
        ErrnoError(EMFILE, "the daemon cannot take another client").message());
  } else {
    admitted.admission_error = WatchProcess(socket, admitted);
  }
  if (absl::IsOutOfRange(admitted.admission_error)) {
    admitted.lease = admitted.quota->TakeRefusalSlot();
    if (!admitted.lease) return admitted.admission_error;
  }
  return admitted;
}

bool PeerAdmission::HaveRightsChanged(const core::Peer& peer) const {
  return peer.admin != IsOperator(peer, admin_group_);
}

absl::Status PeerAdmission::WatchProcess(int socket, Result& admitted) {
  MB_ASSIGN_OR_RETURN(admitted.lease, admitted.quota->Take(ServerResource::kConnections));
  // A process keeps a descriptor of the daemon's until it dies, with or without a connection.
  const absl::StatusOr<QuotaLease> watching = admitted.quota->Take(ServerResource::kProcesses);
  if (!watching.ok() && !processes_.IsWatching(static_cast<pid_t>(admitted.peer.pid))) {
    return watching.status();
  }
  MB_ASSIGN_OR_RETURN(admitted.peer.process, processes_.Identify(socket));
  if (watching.ok()) watched_.try_emplace(admitted.peer.process, *watching);
  return absl::OkStatus();
}

}  // namespace mb::server
