#include "daemon/kubelet/keeper.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "common/os/set_aside.h"
#include "daemon/kubelet/folders.h"
#include "daemon/server/log.h"
#include "daemon/state/state_file.h"

namespace mb::kubelet {
namespace {

constexpr size_t kMaxLeasesFile = size_t{64} << 20;
// Whoever can enter a container's folder may join its domain.
constexpr mode_t kPrivateFolder = 0700;

// With a resource for each GPU, the kubelet lets a container ask for several, and then mounts only
// one of their sockets.
absl::Status CheckOneResource(const Listing& listing, const Units& units) {
  const auto& holders = listing.holders;
  const auto own = std::find_if(holders.begin(), holders.end(),
                                [&](const auto& holder) { return holder.units == units; });
  if (own == holders.end()) return absl::OkStatus();
  const auto resources = std::count_if(holders.begin(), holders.end(), [&](const auto& holder) {
    return holder.pod == own->pod && holder.container == own->container;
  });
  if (resources == 1) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "the container %s asks for memory on %d GPUs, and a container gets one; ask for one resource",
      Quote(own->container), resources));
}

}  // namespace

Keeper::Keeper(const std::string& socket, const std::string& kubelet_folder, const Terms& terms,
               Duration grace)
    : terms_(terms),
      folders_(JoinPath(FolderOf(socket), "containers")),
      leases_file_(JoinPath(FolderOf(socket), "device-plugin.leases")),
      daemon_(DaemonLink::Create(socket, folders_)),
      kubelet_(KubeletLink::Create(kubelet_folder)),
      leases_(grace) {}

absl::Status Keeper::Load() {
  const std::lock_guard lock(mutex_);
  MB_RETURN_IF_ERROR(MakeFolder(folders_, kPrivateFolder));
  const absl::StatusOr<std::string> text = state::ReadStateFile(leases_file_, kMaxLeasesFile);
  const absl::Status status = text.ok() ? leases_.Decode(*text) : text.status();
  if (status.ok() || absl::IsNotFound(status)) return absl::OkStatus();
  MB_ASSIGN_OR_RETURN(const std::string aside, SetAside(leases_file_));
  server::LogWarning(absl::StrFormat("the leases in %s are set aside as %s: %s",
                                     Quote(leases_file_), Quote(aside), status.message()));
  return absl::OkStatus();
}

Keeper::Round Keeper::Tend() {
  const std::lock_guard lock(mutex_);
  absl::StatusOr<DaemonView> view = Look();
  if (!view.ok()) return {.gpus = view.status()};
  // Without a listing, the leases may lack containers that are running.
  if (const absl::Status listed = Observe(*view).status(); !listed.ok()) {
    return {.gpus = gpus_, .listed = listed};
  }
  if (const absl::Status mended = Mend(*view).status(); !mended.ok()) return {.gpus = mended};
  return {.gpus = gpus_, .idle = view->domains.empty() && leases_.all().empty()};
}

absl::StatusOr<Keeper::Grant> Keeper::Allocate(const Units& units) {
  const std::lock_guard lock(mutex_);
  absl::StatusOr<DaemonView> view = Look();
  MB_ASSIGN_OR_RETURN(const Share share, ShareOf(units, gpus_, terms_));
  leases_.OnAllocate(units);
  (view.ok() ? Mend(*view).status() : Store()).IgnoreError();
  return Grant{share, JoinPath(folders_, NameOf(units))};
}

absl::Status Keeper::Start(const Units& units) {
  const std::lock_guard lock(mutex_);
  MB_ASSIGN_OR_RETURN(DaemonView view, Look());
  MB_RETURN_IF_ERROR(ShareOf(units, gpus_, terms_).status());
  leases_.OnStart(units);
  if (const absl::StatusOr<Listing> listing = Observe(view); listing.ok()) {
    MB_RETURN_IF_ERROR(CheckOneResource(*listing, units));
  }
  MB_ASSIGN_OR_RETURN(Failures failures, Mend(view));
  return failures[NameOf(units)];
}

absl::StatusOr<DaemonView> Keeper::Look() {
  absl::StatusOr<DaemonView> view = daemon_->Look();
  if (view.ok()) {
    gpus_ = view->gpus;
  } else {
    leases_.OnNoListing();
  }
  return view;
}

absl::StatusOr<Listing> Keeper::Observe(const DaemonView& view) {
  absl::StatusOr<Listing> listing = kubelet_->List();
  if (listing.ok()) {
    leases_.OnListing(*listing, BusyLeases(leases_, view), SystemClock().Now());
  } else {
    leases_.OnNoListing();
  }
  return listing;
}

// What is stale goes first, to make room for the new guarantees.
absl::StatusOr<Keeper::Failures> Keeper::Mend(DaemonView& view) {
  MB_RETURN_IF_ERROR(Store());
  std::set<std::string> problems;
  MB_RETURN_IF_ERROR(RemoveStale(view, problems));
  Failures failures;
  for (const auto& [name, lease] : leases_.all()) {
    const absl::Status status = lease.active ? Provide(name, lease, view) : absl::OkStatus();
    if (absl::IsUnavailable(status)) return status;
    if (status.ok()) continue;
    failures[name] = status;
    problems.insert(
        absl::StrFormat("the units from %s have no domain: %s", name, status.message()));
  }
  for (const std::string& problem : problems) {
    if (!problems_.contains(problem)) server::LogWarning(problem);
  }
  problems_ = std::move(problems);
  MB_RETURN_IF_ERROR(Store());
  return failures;
}

absl::Status Keeper::RemoveStale(DaemonView& view, std::set<std::string>& problems) {
  for (const std::string& name : StaleListeners(leases_, view)) {
    MB_RETURN_IF_ERROR(daemon_->RemoveListener(name, view.listeners.at(name)));
    view.listeners.erase(name);
  }
  for (const std::string& name : StaleDomains(view)) {
    const DaemonView::Domain& domain = view.domains.at(name);
    absl::Status status = domain.has_clients
                              ? absl::FailedPreconditionError("its processes still run")
                              : daemon_->RemoveDomain(name);
    if (status.ok()) {
      server::LogInfo("removed the domain " + Quote(name));
      view.domains.erase(name);
      continue;
    }
    if (absl::IsUnavailable(status)) return status;
    problems.insert(absl::StrFormat("the domain %s has no container, but must stay: %s",
                                    Quote(name), status.message()));
    // Its units may be another container's by now.
    if (!domain.min.zero()) MB_RETURN_IF_ERROR(daemon_->EndGuarantee(name));
  }
  for (const std::string& name : ListFolder(folders_)) {
    if (!leases_.all().contains(name)) MB_RETURN_IF_ERROR(RemoveFolder(JoinPath(folders_, name)));
  }
  return absl::OkStatus();
}

absl::Status Keeper::Provide(const std::string& name, const Lease& lease, DaemonView& view) {
  MB_ASSIGN_OR_RETURN(const Share share, ShareOf(lease.units, view.gpus, terms_));
  const Repair repair = RepairOf(lease, share, view);
  if (repair.sets_domain) {
    MB_RETURN_IF_ERROR(daemon_->SetDomain(repair.domain, share));
    view.domains[repair.domain] = {{share.gpu}, share.min, share.max};
    server::LogInfo(absl::StrFormat("the domain %s has a min of %s and a max of %s on %s",
                                    Quote(repair.domain), FormatBytes(share.min),
                                    SizeSpec(share.max).ToString(), share.gpu));
  }
  if (!repair.makes_listener) return absl::OkStatus();

  // A mount holds on to a folder, not its name. So a new container gets a new folder, which the
  // last one cannot see, and a running one must keep its own.
  const std::string folder = JoinPath(folders_, name);
  if (lease.renew) MB_RETURN_IF_ERROR(RemoveFolder(folder));
  MB_RETURN_IF_ERROR(MakeFolder(folder, kPublicFolder));
  MB_RETURN_IF_ERROR(daemon_->AddListener(name, repair.domain));
  leases_.OnRenewed(name);
  return absl::OkStatus();
}

absl::Status Keeper::Store() {
  std::string text = leases_.Encode();
  if (text == stored_) return absl::OkStatus();
  MB_RETURN_IF_ERROR(state::ReplaceFile(leases_file_, text, state::Survives::kKill).status());
  stored_ = std::move(text);
  return absl::OkStatus();
}

}  // namespace mb::kubelet
