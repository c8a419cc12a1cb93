#include "daemon/core/access.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/domain_rules.h"

namespace mb::core {
namespace {

// However small an allowance is, this many jobs may share it.
constexpr uint64_t kLeastGuaranteedJobs = 4;

bool HasLists(const Domain& domain) {
  const DomainSettings& settings = domain.settings;
  return settings.restricted || !settings.users.empty() || !settings.groups.empty();
}

bool IsListed(const DomainSettings& settings, const Peer& peer) {
  const auto has = [](const std::vector<std::string>& names, const std::string& name) {
    return std::find(names.begin(), names.end(), name) != names.end();
  };
  return has(settings.users, peer.user) || has(settings.users, std::to_string(peer.uid)) ||
         std::any_of(peer.groups.begin(), peer.groups.end(),
                     [&](const std::string& group) { return has(settings.groups, group); });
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
struct Promise {
  Bytes bytes;
  uint64_t jobs = 0;  // The innermost that have one. The device keeps room for a context for each.

  void operator+=(const Promise& more) {
    bytes += more.bytes;
    jobs += more.jobs;
  }
};

// A job that is being made has its settings, but not yet the devices that follow from them.
bool MayUse(const Domain& domain, DeviceIndex device) {
  return domain.shares[device].allowed && Includes(domain.settings, device);
}

Promise PromisedTo(const Domain& domain, DeviceIndex device, Bytes total,
                   const Domain* without = nullptr) {
  Promise promise;
  if (&domain == without || !MayUse(domain, device)) return promise;
  for (const auto& [id, child] : domain.children) {
    promise += PromisedTo(*child, device, total, without);
  }
  const Bytes own = domain.settings.min.Resolve(total);
  promise.bytes = std::max(promise.bytes, own);
  if (domain.job && !own.zero()) promise.jobs = std::max<uint64_t>(promise.jobs, 1);
  return promise;
}

// To the jobs of one user at or below `domain`.
Promise PromisedToUser(const Domain& domain, uint32_t uid, DeviceIndex device, Bytes total) {
  if (domain.job && domain.owner == uid) return PromisedTo(domain, device, total);
  Promise promise;
  for (const auto& [id, child] : domain.children) {
    promise += PromisedToUser(*child, uid, device, total);
  }
  return promise;
}

// Else many tiny guarantees would keep far more room, for contexts, than they add up to.
absl::Status CheckContexts(const DeviceSpec& device, uint64_t jobs, Bytes allowance) {
  if (device.context.zero() || allowance.unlimited()) return absl::OkStatus();
  const uint64_t most = std::max(kLeastGuaranteedJobs, allowance.count() / device.context.count());
  if (jobs <= most) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "an allowance of %s covers %d jobs with a guarantee, since each also keeps %s for its "
      "context; leave min out, or wait for a job to end",
      FormatBytes(allowance), most, FormatBytes(device.context)));
}

absl::Status CheckListenerGuarantee(const World& world, const Domain& job, DeviceIndex device,
                                    const Peer& peer) {
  const Domain* top = &job;
  while (top->name != peer.bound) top = top->parent;
  const DeviceSpec& spec = world.devices[device].spec;
  const Bytes allowed = PromisedTo(*top, device, spec.total, &job).bytes;
  const Promise wanted = PromisedTo(*top, device, spec.total);
  if (wanted.bytes <= allowed) return CheckContexts(spec, wanted.jobs, allowed);
  return absl::PermissionDeniedError(absl::StrFormat(
      "the guarantees in %s would add up to %s, and its listener may only share out the %s that it "
      "has; lower min",
      Quote(peer.bound), FormatBytes(wanted.bytes), FormatBytes(allowed)));
}

absl::Status CheckUserGuarantee(const World& world, DeviceIndex device, const Peer& peer) {
  const PerUser& quota = *world.settings.per_user;
  const DeviceSpec& spec = world.devices[device].spec;
  const Bytes most = quota.max_guarantee.Resolve(spec.total);
  Promise sum;
  for (const Account* top : world.devices[device].account.children) {
    sum += PromisedToUser(*top->domain, peer.uid, device, spec.total);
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

bool IsPersonal(const World& world, const Domain& domain) {
  return world.settings.per_user && !domain.job && domain.parent != nullptr &&
         domain.parent->name == kUsersDomain;
}

Admits WhoMayJoin(const World& world, const Domain& domain) {
  const bool quotas = world.settings.per_user.has_value();
  // The lists of `users` say who gets a domain below it. A client in `users` would have no quota.
  if (quotas && domain.name == kUsersDomain) return Admits::kOperators;
  if (HasLists(domain)) {
    const bool nobody = domain.settings.users.empty() && domain.settings.groups.empty();
    return nobody ? Admits::kOperators : Admits::kListed;
  }
  if (IsPersonal(world, domain)) return Admits::kOwner;
  for (const Domain* level = domain.parent; level != nullptr; level = level->parent) {
    if (HasLists(*level) || IsPersonal(world, *level)) return Admits::kAsParent;
  }
  const bool voids_quota = quotas && (domain.name == kDefaultDomain || !IsUnderACap(domain));
  return voids_quota ? Admits::kOperators : Admits::kAnyone;
}

absl::Status CheckReach(const std::string& name, const Peer& peer) {
  if (peer.bound.empty() || IsInDomain(name, peer.bound)) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrFormat("this socket serves only %s and the domains below it, not %s; name one of "
                      "those, or none",
                      Quote(peer.bound), Quote(name)));
}

absl::Status CheckAccess(const World& world, const Domain& domain, const Peer& peer,
                         Purpose purpose) {
  if (peer.admin) return absl::OkStatus();
  MB_RETURN_IF_ERROR(CheckReach(domain.name, peer));
  // A listener stands in for the lists of its own domain and of those above it.
  for (const Domain* level = &domain; level != nullptr && level->name != peer.bound;
       level = level->parent) {
    const bool anothers_quota = purpose == Purpose::kJoin && IsPersonal(world, *level) &&
                                level->name != PersonalDomain(level->parent, peer);
    if (HasLists(*level) ? IsListed(level->settings, peer) : !anothers_quota) continue;
    return absl::PermissionDeniedError(
        absl::StrFormat("user %s may not join %s; an operator can add them to its users or groups",
                        Quote(peer.user), Quote(level->name)));
  }
  return absl::OkStatus();
}

absl::Status CheckMayJoin(const World& world, const Domain& domain, const Peer& peer) {
  MB_RETURN_IF_ERROR(CheckAccess(world, domain, peer));
  if (peer.admin || !peer.bound.empty() || WhoMayJoin(world, domain) != Admits::kOperators) {
    return absl::OkStatus();
  }
  // Its lists have let the user pass, so what closes it is the quota.
  const char* remedy = domain.name == kUsersDomain     ? ""
                       : domain.name == kDefaultDomain ? ", or have an operator list them in it"
                                                       : ", or have an operator give this one a "
                                                         "max or list them in it";
  return absl::PermissionDeniedError(
      absl::StrFormat("user %s may not join %s, since that would void their quota; name no domain "
                      "to use their own%s",
                      Quote(peer.user), Quote(domain.name), remedy));
}

absl::Status CheckAllowance(const World& world, const Domain& job, const Peer& peer) {
  const std::optional<PerUser>& quota = world.settings.per_user;
  const bool bound = !peer.bound.empty();
  if (peer.admin) return absl::OkStatus();

  const int32_t priority = job.settings.priority;
  int32_t highest = job.parent->settings.priority;
  if (!bound && quota && quota->max_priority) highest = std::max(highest, *quota->max_priority);
  if (priority > highest) {
    return absl::PermissionDeniedError(absl::StrFormat(
        "a priority of %d is above the %d that user %s may ask for in %s; lower it, or have an "
        "operator raise the domain's priority%s",
        priority, highest, Quote(peer.user), Quote(job.parent->name),
        bound ? "" : " or max_priority in [per_user]"));
  }
  if (job.settings.min == SizeSpec() || (!bound && !quota)) return absl::OkStatus();
  for (DeviceIndex device = 0; device < world.devices.size(); ++device) {
    if (!MayUse(job, device)) continue;
    MB_RETURN_IF_ERROR(bound ? CheckListenerGuarantee(world, job, device, peer)
                             : CheckUserGuarantee(world, device, peer));
  }
  return absl::OkStatus();
}

bool MaySeeDetails(const Peer& reader, uint32_t uid, const std::string& domain) {
  return reader.admin ||
         (reader.uid == uid && (reader.bound.empty() || IsInDomain(domain, reader.bound)));
}

}  // namespace mb::core
