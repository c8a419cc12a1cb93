#include "daemon/core/plan.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status_macros.h"
#include "common/base/text.h"
#include "daemon/core/domain_rules.h"
#include "daemon/core/domains.h"

namespace mb::core {
namespace {

// What a plan sets in a domain.
struct Standing {
  DomainSettings settings;
  bool frozen = false;
  bool retired = false;
};

using Standings = std::map<std::string, Standing>;

// Gives each user's domain that has no max of its own the quota.
void CapUsers(const World& world, const Plan& plan, Standings& standings) {
  // The sum of the children's guarantees, by parent and device. Children come first.
  std::map<std::string, std::vector<Bytes>> below;
  for (auto entry = standings.rbegin(); entry != standings.rend(); ++entry) {
    auto& [name, standing] = *entry;
    std::vector<Bytes>& guarantees = below[name];
    std::vector<Bytes>& parents = below[ParentName(name)];
    guarantees.resize(world.devices.size());
    parents.resize(world.devices.size());
    for (DeviceIndex device = 0; device < world.devices.size(); ++device) {
      const Bytes min = standing.settings.min.Resolve(world.devices[device].spec.total);
      guarantees[device] =
          Includes(standing.settings, device) ? std::max(min, guarantees[device]) : Bytes();
      parents[device] += guarantees[device];
    }
    const auto planned = plan.domains.find(name);
    const bool has_max = planned != plan.domains.end() && planned->second.settings.max;
    if (HasPersonalName(name) && !has_max) {
      standing.settings.max = PersonalCap(world, *plan.per_user, guarantees);
    }
  }
}

absl::StatusOr<Standings> PlannedStandings(const World& world, const Plan& plan) {
  Standings standings = {{kDefaultDomain, {}}};
  for (const auto& [name, planned] : plan.domains) {
    MB_RETURN_IF_ERROR(CheckDomainName(name));
    Standing& standing = standings[name];
    Merge(standing.settings, planned.settings);
    standing.frozen = planned.frozen;
    MB_RETURN_IF_ERROR(CheckSettings(world, name, standing.settings));
    for (std::string above = ParentName(name); !above.empty(); above = ParentName(above)) {
      standings.try_emplace(above);
    }
  }
  if (plan.per_user) CapUsers(world, plan, standings);
  return standings;
}

absl::Status CheckBudgets(const World& world, const std::vector<Bytes>& budgets) {
  bool fit = budgets.size() == world.devices.size();
  for (size_t device = 0; fit && device < budgets.size(); ++device) {
    fit = budgets[device] <= world.devices[device].spec.total;
  }
  if (fit) return absl::OkStatus();
  return absl::InvalidArgumentError("each device needs a budget that is at most its size");
}

// That the guarantees of the domains fit, without those of jobs.
absl::Status CheckOutcome(const World& world, const Domains::Map& domains) {
  for (DeviceIndex device = 0; device < world.devices.size(); ++device) {
    for (auto entry = domains.rbegin(); entry != domains.rend(); ++entry) {
      MB_RETURN_IF_ERROR(
          CheckGuarantees(device, entry->second->shares[device].account, Guarantees::kLasting));
    }
    MB_RETURN_IF_ERROR(
        CheckGuarantees(device, world.devices[device].account, Guarantees::kLasting));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Domains::Reconfigure(const Plan& plan) {
  MB_RETURN_IF_ERROR(CheckBudgets(world_, plan.budgets));
  MB_ASSIGN_OR_RETURN(Standings standings, PlannedStandings(world_, plan));
  size_t missing = standings.size();
  for (const auto& [name, domain] : domains_) {
    if (const auto planned = standings.find(name); planned != standings.end()) {
      --missing;
      if (domain->job) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "%s is a job and ends with its clients; give the domain another name", Quote(name)));
      }
      MB_RETURN_IF_ERROR(CheckKind(*domain, planned->second.settings.kind));
    } else if (!domain->job) {
      Standing& retired = standings[name] = {domain->settings, domain->frozen, /*retired=*/true};
      retired.settings.min = SizeSpec();
    }
  }
  MB_RETURN_IF_ERROR(CheckCount(missing));

  std::vector<Domain*> created;
  // A name sorts after its parent's.
  for (const auto& [name, standing] : standings) {
    if (domains_.contains(name)) continue;
    const std::string parent = ParentName(name);
    created.push_back(&Create(parent.empty() ? nullptr : domains_.at(parent).get(), name));
  }

  // Doing this twice undoes it.
  std::vector<Bytes> budgets = plan.budgets;
  const auto exchange = [&] {
    for (DeviceIndex index = 0; index < budgets.size(); ++index) {
      Device& device = world_.devices[index];
      std::swap(device.spec.budget, budgets[index]);
      world_.settings.devices[index].budget = device.spec.budget;
      world_.ledger.SetBudget(device.account, device.spec.budget);
    }
    for (auto& [name, standing] : standings) {
      Domain& domain = *domains_.at(name);
      std::swap(domain.settings, standing.settings);
      std::swap(domain.frozen, standing.frozen);
      std::swap(domain.retired, standing.retired);
    }
    for (const auto& [name, domain] : domains_) {
      if (domain->parent == nullptr) ApplyLimits(*domain);
    }
  };
  exchange();
  if (absl::Status status = CheckOutcome(world_, domains_); !status.ok()) {
    exchange();
    std::for_each(created.rbegin(), created.rend(), [&](Domain* domain) { Destroy(*domain); });
    return status;
  }

  world_.settings.timing = plan.timing;
  world_.settings.per_user = plan.per_user;
  for (Domain* domain : created) TakeGeneration(*domain);
  std::vector<Domain*> tops;
  for (const auto& [name, domain] : domains_) {
    if (domain->parent == nullptr) tops.push_back(domain.get());
  }
  OutrankJobs(tops);
  for (const auto& [name, domain] : domains_) FitPools(*domain);
  // Parents come first, so none is gone before its turn.
  for (const auto& [name, standing] : standings) Prune(*domains_.at(name));
  return absl::OkStatus();
}

}  // namespace mb::core
