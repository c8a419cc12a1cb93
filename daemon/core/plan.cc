#include "daemon/core/plan.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_format.h"
#include "common/status_macros.h"
#include "common/text.h"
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
using Excesses = absl::flat_hash_map<const Account*, Bytes>;

// Only a max of its own, or planned guarantees above the quota, free a user's domain from that.
void CapUsers(const World& world, const Plan& plan, Standings& standings) {
  std::set<std::string> exempt;
  for (DeviceIndex device = 0; device < world.devices.size(); ++device) {
    const Bytes total = world.devices[device].spec.total;
    std::map<std::string, Bytes> below;
    for (auto entry = standings.rbegin(); entry != standings.rend(); ++entry) {
      const DomainSettings& settings = entry->second.settings;
      if (!Includes(settings.devices, device)) continue;
      const Bytes guarantee = std::max(settings.min.Resolve(total), below[entry->first]);
      below[ParentName(entry->first)] += guarantee;
      if (guarantee > plan.per_user->max.Resolve(total)) exempt.insert(entry->first);
    }
  }
  for (auto& [name, standing] : standings) {
    const auto planned = plan.domains.find(name);
    const bool has_max = planned != plan.domains.end() && planned->second.settings.max;
    if (HasPersonalName(name) && !has_max && !exempt.contains(name)) {
      standing.settings.max = plan.per_user->max;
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

// Calls `visit` for the account of each domain and each device, the deepest first.
template <typename Visit>
void ForEachAccount(const World& world, const Domains::Map& domains, Visit visit) {
  for (DeviceIndex device = 0; device < world.devices.size(); ++device) {
    for (auto entry = domains.rbegin(); entry != domains.rend(); ++entry) {
      const Account& account = entry->second->shares[device].account;
      visit(device, account, account.guarantee - account.max);
    }
    const DeviceAccount& root = world.devices[device].account;
    visit(device, root, root.guarantee - root.budget);
  }
}

// A restart restores jobs whose guarantees may no longer fit. A plan need not mend that, but may
// not make it worse.
Excesses ExcessGuarantees(const World& world, const Domains::Map& domains) {
  Excesses excesses;
  ForEachAccount(world, domains, [&](DeviceIndex /*device*/, const Account& account, Bytes excess) {
    if (!excess.zero()) excesses[&account] = excess;
  });
  return excesses;
}

absl::Status CheckOutcome(const World& world, const Domains::Map& domains, const Excesses& before) {
  absl::Status status;
  for (const auto& [name, domain] : domains) {
    if (!domain->job && !domain->retired) status.Update(CheckHasDevice(*domain));
  }
  ForEachAccount(world, domains, [&](DeviceIndex device, const Account& account, Bytes excess) {
    const auto earlier = before.find(&account);
    if (status.ok() && excess > (earlier == before.end() ? Bytes() : earlier->second)) {
      status = CheckGuarantees(world, device, account);
    }
  });
  return status;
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

  const Excesses before = ExcessGuarantees(world_, domains_);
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
  if (absl::Status status = CheckOutcome(world_, domains_, before); !status.ok()) {
    exchange();
    std::for_each(created.rbegin(), created.rend(), [&](Domain* domain) { Destroy(*domain); });
    return status;
  }

  world_.settings.timing = plan.timing;
  world_.settings.per_user = plan.per_user;
  for (Domain* domain : created) TakeGeneration(*domain);
  for (const auto& [name, domain] : domains_) FitPools(*domain);
  // Parents come first, so none is gone before its turn.
  for (const auto& [name, standing] : standings) Prune(*domains_.at(name));
  return absl::OkStatus();
}

}  // namespace mb::core
