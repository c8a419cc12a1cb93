#include "daemon/core/model/access.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {
namespace {

// However small an allowance is, this many jobs may share it.
constexpr uint64_t kLeastGuaranteedJobs = 4;

bool HasLists(const Domain& domain) {
  const DomainSettings& settings = domain.settings;
  return settings.restricted || !settings.users.empty() || !settings.groups.empty();
}

bool IsAmong(const std::vector<std::string>& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool IsListedAsUser(const DomainSettings& settings, const Peer& peer) {
  return IsAmong(settings.users, peer.user) || IsAmong(settings.users, std::to_string(peer.uid));
}

bool IsListed(const DomainSettings& settings, const Peer& peer) {
  return IsListedAsUser(settings, peer) ||
         std::any_of(peer.groups.begin(), peer.groups.end(),
                     [&](const std::string& group) { return IsAmong(settings.groups, group); });
}

// ", such as 'vision'" if a top-level domain lists `peer`, and else nothing.
std::string SuggestDomain(const CoreState& state, const Peer& peer) {
  const auto found = std::ranges::find_if(state.listing, [&](const Domain* domain) {
    return domain->parent == nullptr && domain->name != kUsersDomain && !domain->retired &&
           IsListed(domain->settings, peer);
  });
  return found == state.listing.end() ? "" : ", such as " + Quote((*found)->name);
}

bool IsUnderACap(const Domain& domain) {
  for (const Domain* level = &domain; level != nullptr; level = level->parent) {
    if (!level->settings.max.unlimited()) return true;
  }
  return false;
}

// Whether a client or a shared buffer is in `domain` or below it.
bool IsInUse(const Domain& domain) {
  return domain.clients > 0 || !domain.buffers.empty() ||
         std::any_of(domain.children.begin(), domain.children.end(),
                     [](const auto& child) { return IsInUse(*child.second); });
}

// Guarantees on one device, including those that jobs have yet to bind.
struct GuaranteeSum {
  Bytes bytes;
  // The innermost jobs with a guarantee. The device keeps room for a context for each.
  uint64_t jobs = 0;

  void operator+=(const GuaranteeSum& more) {
    bytes += more.bytes;
    jobs += more.jobs;
  }
};

// A job that is being made has its settings, but not yet the devices that follow from them.
bool MayUse(const Domain& domain, DeviceIndex device) {
  return domain.per_device[device].allowed && Includes(domain.settings, device);
}

GuaranteeSum GuaranteedTo(const Domain& domain, DeviceIndex device, Bytes total,
                          const Domain* without = nullptr) {
  GuaranteeSum sum;
  if (&domain == without || !MayUse(domain, device)) return sum;
  for (const auto& [id, child] : domain.children) {
    sum += GuaranteedTo(*child, device, total, without);
  }
  const Bytes own = domain.settings.min.Resolve(total);
  sum.bytes = std::max(sum.bytes, own);
  if (domain.job && !own.zero()) sum.jobs = std::max<uint64_t>(sum.jobs, 1);
  return sum;
}

// What is guaranteed to the jobs of one user at or below `domain`.
GuaranteeSum GuaranteedToUser(const Domain& domain, uint32_t uid, DeviceIndex device, Bytes total) {
  if (domain.job && domain.owner == uid) return GuaranteedTo(domain, device, total);
  GuaranteeSum sum;
  for (const auto& [id, child] : domain.children) {
    sum += GuaranteedToUser(*child, uid, device, total);
  }
  return sum;
}

// Limits the number of guaranteed jobs. Otherwise many tiny guarantees would keep far more room,
// for their contexts, than they add up to.
absl::Status CheckContexts(const DeviceSpec& device, uint64_t jobs, Bytes allowance) {
  if (device.context.zero() || allowance.unlimited()) return absl::OkStatus();
  const uint64_t most = std::max(kLeastGuaranteedJobs, allowance.count() / device.context.count());
  if (jobs <= most) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "an allowance of %s covers %d jobs with a guarantee, since each also keeps %s for its "
      "context; leave min out, or wait for a job to end",
      FormatBytes(allowance), most, FormatBytes(device.context)));
}

absl::Status CheckListenerGuarantee(const CoreState& state, const Domain& job, DeviceIndex device,
                                    const Peer& peer) {
  const Domain* top = &job;
  while (top->name != peer.listener_domain) top = top->parent;
  const DeviceSpec& spec = state.devices[device].spec;
  const Bytes allowed = GuaranteedTo(*top, device, spec.total, &job).bytes;
  const GuaranteeSum wanted = GuaranteedTo(*top, device, spec.total);
  if (wanted.bytes <= allowed) return CheckContexts(spec, wanted.jobs, allowed);
  return absl::PermissionDeniedError(absl::StrFormat(
      "the guarantees in %s would add up to %s, and its listener may only share out the %s that it "
      "has; lower min",
      Quote(peer.listener_domain), FormatBytes(wanted.bytes), FormatBytes(allowed)));
}

absl::Status CheckUserGuarantee(const CoreState& state, DeviceIndex device, const Peer& peer) {
  const PerUser& quota = *state.settings.per_user;
  const DeviceSpec& spec = state.devices[device].spec;
  const Bytes most = quota.max_guarantee.Resolve(spec.total);
  GuaranteeSum sum;
  for (const Account* top : state.devices[device].account.children()) {
    sum += GuaranteedToUser(*top->domain(), peer.uid, device, spec.total);
  }
  if (sum.bytes <= most) {
    return CheckContexts(spec, sum.jobs, std::min(most, quota.max.Resolve(spec.total)));
  }
  return absl::PermissionDeniedError(absl::StrFormat(
      "the jobs of user %s would have guarantees of %s, above the %s allowed; lower min",
      Quote(peer.user), FormatBytes(sum.bytes), FormatBytes(most)));
}

}  // namespace

std::string PersonalDomain(const Domain* users, const Peer& peer) {
  const std::string number = std::to_string(peer.uid);
  // An owner of 0 means that nobody has used the domain. Root is an operator, and has no quota.
  if (users != nullptr && peer.uid != 0) {
    for (const auto& [id, domain] : users->children) {
      if (domain->job || domain->owner != peer.uid) continue;
      if (peer.user == number || IsInUse(*domain)) return domain->name;
    }
  }
  std::string name = "users/" + peer.user;
  if (peer.user.find('/') == std::string::npos && CheckDomainName(name).ok()) return name;
  return "users/" + number;
}

bool IsPersonal(const CoreState& state, const Domain& domain) {
  return state.settings.per_user && !domain.job && domain.parent != nullptr &&
         domain.parent->name == kUsersDomain;
}

Admits WhoMayJoin(const CoreState& state, const Domain& domain) {
  const bool quotas = state.settings.per_user.has_value();
  // The lists of `users` say who gets a domain below it. A client in `users` would have no quota.
  if (quotas && domain.name == kUsersDomain) return Admits::kOperators;
  if (HasLists(domain)) {
    const bool nobody = domain.settings.users.empty() && domain.settings.groups.empty();
    return nobody ? Admits::kOperators : Admits::kListed;
  }
  if (IsPersonal(state, domain)) return Admits::kOwner;
  for (const Domain* level = domain.parent; level != nullptr; level = level->parent) {
    if (HasLists(*level) || IsPersonal(state, *level)) return Admits::kAsParent;
  }
  const bool voids_quota = quotas && (domain.name == kDefaultDomain || !IsUnderACap(domain));
  return voids_quota ? Admits::kOperators : Admits::kAnyone;
}

absl::Status CheckWithinListener(const std::string& name, const Peer& peer) {
  if (peer.listener_domain.empty() || IsInDomain(name, peer.listener_domain))
    return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrFormat("this socket serves only %s and the domains below it, not %s; name one of "
                      "those, or none",
                      Quote(peer.listener_domain), Quote(name)));
}

absl::Status CheckAccess(const CoreState& state, const Domain& domain, const Peer& peer,
                         AccessPurpose purpose) {
  if (peer.admin) return absl::OkStatus();
  MB_RETURN_IF_ERROR(CheckWithinListener(domain.name, peer));
  // A listener stands in for the lists of its own domain and of those above it.
  for (const Domain* level = &domain; level != nullptr && level->name != peer.listener_domain;
       level = level->parent) {
    const bool anothers_quota = purpose == AccessPurpose::kJoin && IsPersonal(state, *level) &&
                                level->name != PersonalDomain(level->parent, peer);
    if (HasLists(*level) ? IsListed(level->settings, peer) : !anothers_quota) continue;
    // Whoever is turned away from `default` has probably left out their team's domain.
    const bool by_default = purpose == AccessPurpose::kJoin && domain.name == kDefaultDomain;
    return absl::PermissionDeniedError(absl::StrFormat(
        "user %s may not join %s; %s add them to its users or groups", Quote(peer.user),
        Quote(level->name),
        by_default ? "name another domain" + SuggestDomain(state, peer) + ", or have an operator"
                   : "an operator can"));
  }
  return absl::OkStatus();
}

absl::Status CheckMayJoin(const CoreState& state, const Domain& domain, const Peer& peer) {
  MB_RETURN_IF_ERROR(CheckAccess(state, domain, peer));
  if (peer.admin || !peer.listener_domain.empty() ||
      WhoMayJoin(state, domain) != Admits::kOperators) {
    return absl::OkStatus();
  }
  // The domain's lists admit the user, so it is the quota that closes the domain to them.
  const char* remedy = domain.name == kUsersDomain     ? ""
                       : domain.name == kDefaultDomain ? ", or have an operator list them in it"
                                                       : ", or have an operator give this one a "
                                                         "max or list them in it";
  return absl::PermissionDeniedError(
      absl::StrFormat("user %s may not join %s, since that would void their quota; name no domain "
                      "to use their own%s",
                      Quote(peer.user), Quote(domain.name), remedy));
}

Domain* FindListedDefault(const CoreState& state, const Peer& peer) {
  const auto order = [&](const Domain& domain) {
    return std::tuple(!IsListedAsUser(domain.settings, peer), -std::ranges::count(domain.name, '/'),
                      std::string_view(domain.name));
  };
  Domain* first = nullptr;
  for (Domain* domain : state.listing) {
    if (!domain->settings.as_default || domain->retired || !IsListed(domain->settings, peer) ||
        !CheckMayJoin(state, *domain, peer).ok()) {
      continue;
    }
    if (first == nullptr || order(*domain) < order(*first)) first = domain;
  }
  return first;
}

int32_t HighestPriorityFor(const CoreState& state, const Domain& job, const Peer& peer) {
  const std::optional<PerUser>& quota = state.settings.per_user;
  const int32_t inherited = job.parent->settings.priority;
  if (!peer.listener_domain.empty() || !quota) return inherited;
  return std::max(inherited, quota->max_priority.value_or(inherited));
}

absl::Status CheckAllowance(const CoreState& state, const Domain& job, const Peer& peer) {
  const std::optional<PerUser>& quota = state.settings.per_user;
  const bool through_listener = !peer.listener_domain.empty();
  if (peer.admin) return absl::OkStatus();

  const int32_t priority = job.settings.priority;
  const int32_t highest = HighestPriorityFor(state, job, peer);
  if (priority > highest) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "a priority of %d is above the %d that user %s may ask for in %s; lower it, or have an "
        "operator raise the domain's priority%s",
        priority, highest, Quote(peer.user), Quote(job.parent->name),
        through_listener ? "" : " or max_priority in [per_user]"));
  }
  if (job.settings.min == SizeSpec() || (!through_listener && !quota)) return absl::OkStatus();
  for (DeviceIndex device = 0; device < state.devices.size(); ++device) {
    if (!MayUse(job, device)) continue;
    MB_RETURN_IF_ERROR(through_listener ? CheckListenerGuarantee(state, job, device, peer)
                                        : CheckUserGuarantee(state, device, peer));
  }
  return absl::OkStatus();
}

bool MaySeeDetails(const Peer& reader, uint32_t uid, const std::string& domain) {
  return reader.admin || (reader.uid == uid && (reader.listener_domain.empty() ||
                                                IsInDomain(domain, reader.listener_domain)));
}

}  // namespace mb::core
