#include "daemon/core/domains/desired_config.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/domains/domains.h"
#include "daemon/core/model/domain_rules.h"

namespace mb::core {
namespace {

// What one domain will be like once the configuration is in force.
struct DomainTarget {
  DomainSettings settings;
  bool frozen = false;
  bool retired = false;
};

using DomainTargets = std::map<std::string, DomainTarget>;

// Gives each user's domain that has no max of its own the quota.
void CapUsers(const CoreState& state, const DesiredConfig& config, DomainTargets& targets) {
  // The sum of the children's guarantees, by parent and device. Children come first.
  std::map<std::string, std::vector<Bytes>> below;
  for (auto entry = targets.rbegin(); entry != targets.rend(); ++entry) {
    auto& [name, target] = *entry;
    std::vector<Bytes>& guarantees = below[name];
    std::vector<Bytes>& parents = below[ParentName(name)];
    guarantees.resize(state.devices.size());
    parents.resize(state.devices.size());
    for (DeviceIndex device = 0; device < state.devices.size(); ++device) {
      const Bytes min = target.settings.min.Resolve(state.devices[device].spec.total);
      guarantees[device] =
          Includes(target.settings, device) ? std::max(min, guarantees[device]) : Bytes();
      parents[device] += guarantees[device];
    }
    const auto desired = config.domains.find(name);
    const bool has_max = desired != config.domains.end() && desired->second.settings.max;
    if (HasPersonalName(name) && !has_max) {
      target.settings.max = PersonalCap(state, *config.per_user, guarantees);
    }
  }
}

absl::StatusOr<DomainTargets> ResolveTargets(const CoreState& state, const DesiredConfig& config) {
  DomainTargets targets = {{kDefaultDomain, {}}};
  for (const auto& [name, desired] : config.domains) {
    MB_RETURN_IF_ERROR(CheckDomainName(name));
    DomainTarget& target = targets[name];
    Merge(target.settings, desired.settings);
    target.frozen = desired.frozen;
    MB_RETURN_IF_ERROR(CheckSettings(state, name, target.settings));
    for (std::string above = ParentName(name); !above.empty(); above = ParentName(above)) {
      targets.try_emplace(above);
    }
  }
  if (config.per_user) CapUsers(state, config, targets);
  return targets;
}

absl::Status CheckBudgets(const CoreState& state, const std::vector<Bytes>& budgets) {
  bool fit = budgets.size() == state.devices.size();
  for (size_t device = 0; fit && device < budgets.size(); ++device) {
    fit = budgets[device] <= state.devices[device].spec.total;
  }
  if (fit) return absl::OkStatus();
  return absl::InvalidArgumentError("each device needs a budget that is at most its size");
}

// That the guarantees of the domains fit, without those of jobs.
absl::Status CheckOutcome(const CoreState& state, const Domains::Map& domains) {
  for (DeviceIndex device = 0; device < state.devices.size(); ++device) {
    for (auto entry = domains.rbegin(); entry != domains.rend(); ++entry) {
      MB_RETURN_IF_ERROR(
          CheckGuarantees(device, entry->second->per_device[device].account, Guarantees::kLasting));
    }
    MB_RETURN_IF_ERROR(
        CheckGuarantees(device, state.devices[device].account, Guarantees::kLasting));
  }
  return absl::OkStatus();
}

}  // namespace

DesiredConfig Domains::CurrentConfig() const {
  DesiredConfig config{.timing = state_.settings.timing,
                       .per_user = state_.settings.per_user,
                       .spill = state_.settings.spill};
  for (const Device& device : state_.devices) config.budgets.push_back(device.spec.budget);
  for (const auto& [name, domain] : domains_) {
    config.domains[name] = {AsChange(domain->settings), domain->frozen};
  }
  return config;
}

absl::Status Domains::Reconfigure(const DesiredConfig& config) {
  MB_RETURN_IF_ERROR(CheckBudgets(state_, config.budgets));
  MB_ASSIGN_OR_RETURN(DomainTargets targets, ResolveTargets(state_, config));
  size_t missing = targets.size();
  for (const auto& [name, domain] : domains_) {
    if (const auto desired = targets.find(name); desired != targets.end()) {
      --missing;
      if (domain->job) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "%s is a job and ends with its clients; give the domain another name", Quote(name)));
      }
      MB_RETURN_IF_ERROR(CheckKind(*domain, desired->second.settings.kind));
    } else if (!domain->job) {
      DomainTarget& retired = targets[name] = {domain->settings, domain->frozen, /*retired=*/true};
      retired.settings.min = SizeSpec();
    }
  }
  MB_RETURN_IF_ERROR(CheckCount(missing));

  std::vector<Domain*> created;
  // A name sorts after its parent's.
  for (const auto& [name, target] : targets) {
    if (domains_.contains(name)) continue;
    const std::string parent = ParentName(name);
    created.push_back(&Create(parent.empty() ? nullptr : domains_.at(parent).get(), name));
  }

  // Swaps the desired values with the present ones, so a second call undoes the first.
  std::vector<Bytes> budgets = config.budgets;
  const auto exchange = [&] {
    for (DeviceIndex index = 0; index < budgets.size(); ++index) {
      Device& device = state_.devices[index];
      std::swap(device.spec.budget, budgets[index]);
      state_.settings.devices[index].budget = device.spec.budget;
      state_.ledger.SetBudget(device.account, device.spec.budget);
    }
    for (auto& [name, target] : targets) {
      Domain& domain = *domains_.at(name);
      std::swap(domain.settings, target.settings);
      std::swap(domain.frozen, target.frozen);
      std::swap(domain.retired, target.retired);
    }
    for (const auto& [name, domain] : domains_) {
      if (domain->parent == nullptr) ApplyLimits(*domain);
    }
  };
  exchange();
  if (absl::Status status = CheckOutcome(state_, domains_); !status.ok()) {
    exchange();
    std::for_each(created.rbegin(), created.rend(), [&](Domain* domain) { Destroy(*domain); });
    return status;
  }

  state_.settings.timing = config.timing;
  state_.settings.per_user = config.per_user;
  state_.settings.spill = config.spill;
  for (Domain* domain : created) TakeGeneration(*domain);
  std::vector<Domain*> tops;
  for (const auto& [name, domain] : domains_) {
    if (domain->parent == nullptr) tops.push_back(domain.get());
  }
  OutrankJobs(tops);
  for (const auto& [name, domain] : domains_) FitPools(*domain);
  // Parents come first, so none is gone before its turn.
  for (const auto& [name, target] : targets) Prune(*domains_.at(name));
  return absl::OkStatus();
}

}  // namespace mb::core
