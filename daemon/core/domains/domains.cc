#include "daemon/core/domains/domains.h"

#include <tuple>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/job_name.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/memory/allotment_limits.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/allotments.h"

namespace mb::core {
namespace {

// `domain` and everything below it, parents first.
std::vector<Domain*> Subtree(Domain& domain) {
  std::vector<Domain*> all = {&domain};
  for (size_t next = 0; next < all.size(); ++next) {
    for (const auto& [id, child] : all[next]->children) all.push_back(child);
  }
  return all;
}

// The job's own `name` is left out if jobs below it would have no room for theirs.
std::string FullJobName(const Domain& parent, const std::string& name, uint64_t number) {
  std::string plain = absl::StrFormat("%s/job-%d", parent.name, number);
  const size_t depth = std::count(plain.begin(), plain.end(), '/') + 1;
  const size_t kept = (kMaxDomainDepth - std::min(depth, kMaxDomainDepth)) * sizeof "/job-99";
  if (name.empty() || plain.size() + name.size() + 1 + kept > kMaxDomainName) return plain;
  return absl::StrFormat("%s/%s.job-%d", parent.name, name, number);
}

// One device that the peak fits on will do, since the job may never use the others.
absl::Status CheckPeakToBind(const CoreState& state, const Domain& job) {
  absl::Status status;
  for (DeviceIndex device = 0; device < job.per_device.size(); ++device) {
    if (!job.per_device[device].allowed) continue;
    status = CheckPeak(device, job.per_device[device].account,
                       job.peak_to_bind.Resolve(state.devices[device].spec.total));
    if (status.ok()) break;
  }
  return status;
}

// Every account whose limit a change of `siblings` bears on: theirs, and those below and above
// them. Each comes before its parent.
std::vector<const Account*> AccountsAround(const std::vector<Domain*>& siblings,
                                           DeviceIndex device) {
  std::vector<const Account*> accounts;
  for (Domain* sibling : siblings) {
    for (const Domain* level : Subtree(*sibling)) {
      accounts.push_back(&level->per_device[device].account);
    }
  }
  std::reverse(accounts.begin(), accounts.end());
  while (accounts.back()->parent() != nullptr) accounts.push_back(accounts.back()->parent());
  return accounts;
}

// The job below `account` that is the first to lose its guarantee: the one with the lowest
// priority, and of those the youngest. A job that only shares out the min of a domain in between
// adds nothing to the guarantees of `account`, and is passed over.
Domain* FindJobToOutrank(const Account& account) {
  Domain* first = nullptr;
  const auto consider = [&first](Domain* job) {
    if (job == nullptr) return;
    if (first == nullptr ||
        std::tie(job->settings.priority, first->id) < std::tie(first->settings.priority, job->id)) {
      first = job;
    }
  };
  for (const Account* child : account.children()) {
    if (child->domain() == nullptr) continue;
    if (child->child_guarantees() > child->min()) {
      consider(FindJobToOutrank(*child));
    } else if (child->domain()->job && !child->min().zero()) {
      consider(child->domain());
    }
  }
  return first;
}

std::vector<Bytes> GuaranteesByDevice(const Domain& domain) {
  std::vector<Bytes> guarantees;
  guarantees.reserve(domain.per_device.size());
  for (const DomainDeviceState& domain_device : domain.per_device)
    guarantees.push_back(domain_device.account.guarantee());
  return guarantees;
}

}  // namespace

Domains::Domains(CoreState& state, SegmentCache& segment_cache, SharedBufferTable& buffer_table)
    : state_(state), segment_cache_(segment_cache), buffer_table_(buffer_table) {
  Create(nullptr, kDefaultDomain).generation = 1;
}

absl::StatusOr<Domain*> Domains::Find(const std::string& name) const {
  if (const auto found = domains_.find(name); found != domains_.end()) return found->second.get();
  MB_RETURN_IF_ERROR(CheckDomainName(name));
  if (IsNamedAsJob(name)) {
    return absl::NotFoundError(absl::StrFormat("the job %s has ended", Quote(name)));
  }
  return absl::NotFoundError(absl::StrFormat(
      "there is no domain %s; see `membroker domain list`, or make it with `membroker domain set "
      "%s`",
      Quote(name), name));
}

absl::StatusOr<Domain*> Domains::FindFor(const Peer& peer, const std::string& wanted) {
  const auto find_wanted = [&]() -> absl::StatusOr<Domain*> {
    absl::StatusOr<Domain*> found = Find(wanted);
    if (!absl::IsNotFound(found.status()) || !IsNamedAsJob(wanted)) return found;
    return absl::NotFoundError(
        absl::StrFormat("%s; give this process a `membroker run --domain "
                        "NAME` of its own",
                        found.status().message()));
  };
  if (!peer.listener_domain.empty()) {
    if (wanted.empty()) return Find(peer.listener_domain);
    // Before the search, which would tell what other domains there are.
    MB_RETURN_IF_ERROR(CheckWithinListener(wanted, peer));
    return find_wanted();
  }
  if (Domain* chosen = wanted.empty() ? FindListedDefault(state_, peer) : nullptr) return chosen;
  if (!state_.settings.per_user) return wanted.empty() ? Find(kDefaultDomain) : find_wanted();
  const auto users = domains_.find(kUsersDomain);
  const std::string own =
      PersonalDomain(users == domains_.end() ? nullptr : users->second.get(), peer);
  if (!wanted.empty() && !IsInDomain(wanted, own)) return find_wanted();
  MB_ASSIGN_OR_RETURN(Domain * personal, ClaimPersonal(own, peer));
  return wanted.empty() ? personal : find_wanted();
}

absl::StatusOr<Domain*> Domains::ClaimPersonal(const std::string& name, const Peer& peer) {
  MB_ASSIGN_OR_RETURN(Domain * personal, domains_.contains(name) ? Find(name) : Set(name, {}));
  if (personal->job || personal->owner == peer.uid) return personal;
  for (const auto& [id, sibling] : personal->parent->children) {
    if (sibling != personal && (sibling->job || sibling->owner != peer.uid)) continue;
    sibling->owner = sibling == personal ? peer.uid : 0;
    state_.changes.domains.push_back(sibling->name);
  }
  return personal;
}

absl::StatusOr<Domain*> Domains::Set(const std::string& name, const DomainChange& change) {
  MB_RETURN_IF_ERROR(CheckDomainName(name));
  Domain* domain = nullptr;
  std::vector<std::string> missing;
  for (size_t end = 0; end != std::string::npos;) {
    end = name.find('/', end + 1);
    const auto found = domains_.find(name.substr(0, end));
    if (found == domains_.end()) {
      missing.push_back(name.substr(0, end));
    } else {
      domain = found->second.get();
    }
  }
  if (!missing.empty() && domain != nullptr && domain->job) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s is a job and ends with its clients; put %s elsewhere",
                        Quote(domain->name), Quote(name)));
  }
  if (!missing.empty() && domain != nullptr && domain->retired) return RetiredError(*domain);
  MB_RETURN_IF_ERROR(CheckCount(missing.size()));

  std::vector<Domain*> created;
  created.reserve(missing.size());
  for (const std::string& level : missing) created.push_back(domain = &Create(domain, level));
  DomainSettings settings = domain->settings;
  Merge(settings, change);
  const bool inherited = domain->inherits_priority;
  if (change.priority) domain->inherits_priority = false;
  if (const absl::Status status = Configure(*domain, std::move(settings)); !status.ok()) {
    domain->inherits_priority = inherited;
    std::for_each(created.rbegin(), created.rend(), [&](Domain* level) { Destroy(*level); });
    return status;
  }
  for (Domain* level : created) {
    TakeGeneration(*level);
    if (IsPersonal(state_, *level) && !(level == domain && change.max)) {
      level->settings.max =
          PersonalCap(state_, *state_.settings.per_user, GuaranteesByDevice(*level));
      ApplyLimits(*level);
    }
  }
  return domain;
}

absl::Status Domains::Remove(const std::string& name) {
  MB_ASSIGN_OR_RETURN(Domain * domain, Find(name));
  if (name == kDefaultDomain) {
    return absl::FailedPreconditionError("the domain 'default' always exists; set its max instead");
  }
  Bytes held;
  for (const DomainDeviceState& domain_device : domain->per_device)
    held += domain_device.account.held();
  size_t clients = 0;
  for (const Domain* level : Subtree(*domain)) clients += level->clients;
  if (clients > 0) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s is in use: %d %s %s; wait for that to end, or use `membroker evict %s`", Quote(name),
        clients, clients == 1 ? "client holds" : "clients hold", FormatBytes(held), name));
  }
  if (!domain->children.empty()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("%s has other domains below it, such as %s; remove those first",
                        Quote(name), Quote(domain->children.begin()->second->name)));
  }
  if (!domain->buffers.empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "%s has shared buffers, such as %s; remove them with `membroker buffer rm`, and wait for "
        "their users to close them",
        Quote(name), Quote(domain->buffers.begin()->second->name)));
  }
  generations_[name] = domain->generation;
  Destroy(*domain);
  return absl::OkStatus();
}

absl::Status Domains::Freeze(const std::string& name, bool frozen) {
  MB_ASSIGN_OR_RETURN(Domain * domain, Find(name));
  domain->frozen = frozen;
  ApplyLimits(*domain);
  return absl::OkStatus();
}

absl::StatusOr<Domain*> Domains::MakeJob(Domain& parent, const JobSpec& job,
                                         const std::vector<DeviceIndex>& devices,
                                         const Peer& peer) {
  DomainSettings settings = parent.settings;
  settings.min = job.min;
  settings.max = job.max.value_or(SizeSpec::Unlimited());
  settings.priority = job.priority.value_or(parent.settings.priority);
  settings.allotment = job.allotment;
  settings.devices = devices;
  settings.absent_devices.clear();
  // Nobody else may join the job and use up its limits. The number holds while names cannot be
  // looked up.
  settings.users = {std::to_string(peer.uid)};
  settings.groups.clear();
  settings.as_default = false;
  const bool allotted = job.allotment != SizeSpec();
  if (allotted || !job.name.empty()) MB_RETURN_IF_ERROR(CheckJobName(job.name));
  std::string name = allotted ? AllottedJobName(parent.name, job.name) : job.former_name;
  if (const auto made = domains_.find(name); allotted && made != domains_.end()) {
    MB_RETURN_IF_ERROR(CheckMayJoin(state_, *made->second, peer));
    return made->second.get();
  }
  MB_RETURN_IF_ERROR(CheckCount(1));

  if (!IsNamedAsJob(name) || name.substr(0, name.rfind('/')) != parent.name) name.clear();
  while (name.empty() || domains_.contains(name)) {
    name = FullJobName(parent, job.name, ++jobs_made_);
  }
  MB_RETURN_IF_ERROR(CheckDomainName(name));

  Domain& domain = Create(&parent, name);
  domain.job = true;
  domain.no_spill = job.no_spill;
  domain.generation = 1;
  // A container's uid is not the node's user of that number.
  domain.owner = peer.listener_domain.empty() ? peer.uid : kNoOwner;
  const bool bind_on_use = job.bind_on_use && !allotted;
  for (DomainDeviceState& domain_device : domain.per_device) domain_device.bound = !bind_on_use;
  domain.inherits_priority = !job.priority;
  // The allowance comes first, so that a guarantee beyond it displaces nothing.
  absl::Status status = CheckSettings(state_, name, settings);
  domain.settings = settings;
  if (status.ok()) status = CheckAllowance(state_, domain, peer);
  if (status.ok()) status = Configure(domain, std::move(settings));
  if (status.ok() && job.peak && bind_on_use) {
    domain.peak_to_bind = *job.peak;
    status = CheckPeakToBind(state_, domain);
  } else if (status.ok() && job.peak) {
    status =
        Declare(domain.burster, domain, *job.peak, devices,
                [&](DeviceIndex device) -> Account& { return domain.per_device[device].account; });
  }
  if (status.ok()) return &domain;
  Destroy(domain);
  return status;
}

void Domains::Prune(Domain& domain) {
  for (Domain* level = &domain; level != nullptr && (level->job || level->retired) &&
                                level->clients == 0 && level->children.empty();) {
    if (level->job) {
      buffer_table_.MoveToParent(*level);
    } else if (level->buffers.empty()) {
      generations_[level->name] = level->generation;
    } else {
      kept_by_buffers_.insert(level->name);
      return;
    }
    Destroy(*std::exchange(level, level->parent));
  }
}

void Domains::RemoveUnusedRetired() {
  for (auto name = kept_by_buffers_.begin(); name != kept_by_buffers_.end();) {
    const auto found = domains_.find(*name);
    if (found != domains_.end() && found->second->retired && !found->second->buffers.empty()) {
      ++name;
      continue;
    }
    name = kept_by_buffers_.erase(name);
    if (found != domains_.end() && found->second->retired) Prune(*found->second);
  }
}

absl::Status Domains::Declare(Burster& burster, const Domain& domain, const SizeSpec& peak,
                              const std::vector<DeviceIndex>& devices,
                              absl::FunctionRef<Account&(DeviceIndex)> account_on) const {
  for (DeviceIndex device = 0; device < state_.devices.size(); ++device) {
    if (!Includes(devices, device) || !domain.per_device[device].allowed) continue;
    const Bytes size = peak.Resolve(state_.devices[device].spec.total);
    MB_RETURN_IF_ERROR(CheckPeak(device, account_on(device), size));
    const Bytes charged = std::min(RoundUp(size, kSegmentUnit), CapOf(account_on(device)));
    if (!charged.zero()) Ledger::Declare(burster, account_on(device), charged);
  }
  return absl::OkStatus();
}

Domain& Domains::Create(Domain* parent, const std::string& name, DomainId id) {
  Domain& domain = *domains_.emplace(name, std::make_unique<Domain>()).first->second;
  domain.name = name;
  domain.id = Raw(id) != 0 ? id : DomainId{state_.NextId()};
  domain.parent = parent;
  domain.per_device = std::vector<DomainDeviceState>(state_.devices.size());
  for (DeviceIndex device = 0; device < domain.per_device.size(); ++device) {
    Account& above =
        parent != nullptr ? parent->per_device[device].account : state_.devices[device].account;
    state_.ledger.OpenDomain(domain.per_device[device].account, above, domain);
  }
  if (parent != nullptr) parent->children.emplace(domain.id, &domain);
  ApplyLimits(domain);
  FitPools(domain);
  return domain;
}

void Domains::TakeGeneration(Domain& domain) {
  const auto earlier = generations_.extract(domain.name);
  domain.generation = earlier.empty() ? 1 : earlier.mapped() + 1;
}

void Domains::Destroy(Domain& domain) {
  state_.changes.domains.push_back(domain.name);
  for (DeviceIndex device = 0; device < domain.per_device.size(); ++device) {
    segment_cache_.Empty(domain, device);
    state_.ledger.CloseDomain(domain.per_device[device].account);
  }
  if (domain.parent != nullptr) domain.parent->children.erase(domain.id);
  std::erase(state_.allotted, &domain);
  std::erase(state_.listing, &domain);
  domains_.erase(domains_.find(domain.name));
  for (DeviceIndex device = 0; device < state_.devices.size(); ++device) {
    FitAllotments(state_, segment_cache_, device);
  }
}

absl::Status Domains::Configure(Domain& domain, DomainSettings settings) {
  MB_RETURN_IF_ERROR(CheckSettings(state_, domain.name, settings));
  MB_RETURN_IF_ERROR(CheckKind(domain, settings.kind));
  std::swap(domain.settings, settings);
  ApplyLimits(domain);
  absl::Status status = CheckTree(domain, domain.job ? Guarantees::kAll : Guarantees::kLasting);
  // A job needs a device now. A domain may wait for one that is absent, and one that had none
  // before can still be changed in other ways.
  const bool same_devices = settings.devices == domain.settings.devices;
  if (domain.job || !(same_devices || FindPinnedToAbsentDevice(domain) != nullptr)) {
    status.Update(CheckHasDevice(domain));
  }
  if (status.ok()) {
    if (!domain.job) OutrankJobs({&domain});
    FitPools(domain);
  } else {
    domain.settings = std::move(settings);
    ApplyLimits(domain);
  }
  return status;
}

void Domains::ApplyLimits(Domain& domain) {
  for (Domain* level : Subtree(domain)) {
    std::erase(state_.allotted, level);
    if (IsAllotted(*level)) state_.allotted.push_back(level);
    if (!level->job) {
      std::erase(state_.listing, level);
      const bool lists = !level->settings.users.empty() || !level->settings.groups.empty();
      if (lists) state_.listing.push_back(level);
    }
    state_.changes.domains.push_back(level->name);
    if (level->inherits_priority) level->settings.priority = level->parent->settings.priority;
    for (DeviceIndex device = 0; device < level->per_device.size(); ++device) {
      DomainDeviceState& domain_device = level->per_device[device];
      const Bytes total = state_.devices[device].spec.total;
      domain_device.allowed =
          Includes(level->settings, device) &&
          (level->parent == nullptr || level->parent->per_device[device].allowed);
      Ledger::SetFrozen(domain_device.account, level->frozen);
      state_.ledger.SetLimits(domain_device.account,
                              domain_device.allowed && domain_device.bound
                                  ? level->settings.min.Resolve(total)
                                  : Bytes(),
                              domain_device.allowed ? level->settings.max.Resolve(total) : Bytes());
    }
  }
  for (DeviceIndex device = 0; device < state_.devices.size(); ++device) {
    FitAllotments(state_, segment_cache_, device);
  }
}

absl::Status Domains::CheckTree(Domain& domain, Guarantees counted) const {
  for (DeviceIndex device = 0; device < domain.per_device.size(); ++device) {
    for (const Account* account : AccountsAround({&domain}, device)) {
      MB_RETURN_IF_ERROR(CheckGuarantees(device, *account, counted));
    }
  }
  return absl::OkStatus();
}

void Domains::OutrankJobs(const std::vector<Domain*>& siblings) {
  for (DeviceIndex device = 0; device < state_.devices.size(); ++device) {
    for (const Account* account : AccountsAround(siblings, device)) {
      while (account->guarantee() > ConfiguredMax(*account)) {
        Domain* job = FindJobToOutrank(*account);
        if (job == nullptr) break;
        job->settings.min = SizeSpec();
        ApplyLimits(*job);
        outranked_jobs_.push_back(job->name);
      }
    }
  }
}

void Domains::FitPools(Domain& domain) {
  const DomainSettings& settings = domain.settings;
  for (DeviceIndex device = 0; device < domain.per_device.size(); ++device) {
    const Bytes total = state_.devices[device].spec.total;
    segment_cache_.SetLimits(
        domain, device,
        {settings.pool, settings.max_cached_bytes.Resolve(total), settings.max_cached_buffers,
         settings.max_size_buckets, settings.reclaim_at.Resolve(total)});
    segment_cache_.MakeRoom(device, domain.per_device[device].account);
  }
}

absl::Status Domains::CheckCount(size_t more) const {
  if (domains_.size() + more <= kMaxDomains) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrFormat(
      "the daemon has its limit of %d domains and jobs; remove some first", kMaxDomains));
}

}  // namespace mb::core
