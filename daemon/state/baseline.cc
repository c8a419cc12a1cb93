#include "daemon/state/baseline.h"

#include <utility>

#include "common/status_macros.h"
#include "daemon/core/domain_rules.h"

namespace mb::state {
namespace {

std::optional<std::string> ValueIn(const std::optional<Values>& entry, const std::string& key) {
  if (!entry || !entry->contains(key)) return std::nullopt;
  return entry->at(key);
}

void InsertWithParents(std::set<std::string>& names, std::string name) {
  while (!name.empty() && names.insert(name).second) name = core::ParentName(name);
}

}  // namespace

Baseline::Baseline(core::Plan plan, std::vector<std::string> uuids)
    : plan_(std::move(plan)), uuids_(std::move(uuids)), names_{core::kDefaultDomain} {
  for (const auto& [name, domain] : plan_.domains) InsertWithParents(names_, name);
}

std::optional<Values> Baseline::EntryOf(const std::string& name) const {
  const auto found = plan_.domains.find(name);
  if (found == plan_.domains.end()) return std::nullopt;
  return ToValues(found->second.settings, uuids_);
}

bool Baseline::IsUsersOwn(const std::string& name) const {
  return plan_.per_user && core::HasPersonalName(name);
}

StoredDomains Baseline::Reconcile(const StoredDomains& stored) const {
  StoredDomains kept;
  // What stays in any case. Children come first, and so can keep their parents.
  std::set<std::string> needed = {core::kDefaultDomain};
  auto next_entry = plan_.domains.rbegin();
  for (auto record = stored.rbegin(); record != stored.rend(); ++record) {
    const std::string& name = record->first;
    for (; next_entry != plan_.domains.rend() && next_entry->first > name; ++next_entry) {
      if (!stored.contains(next_entry->first)) InsertWithParents(needed, next_entry->first);
    }
    StoredDomain domain = record->second;
    const std::optional<Values> entry = EntryOf(name);
    if (domain.removed) {
      if (!Has(name)) continue;
      if (entry == domain.configured && !needed.contains(name)) {
        kept.emplace(name, std::move(domain));
      } else {
        InsertWithParents(needed, name);
      }
      continue;
    }
    // Its changes go with a domain that was taken out of the configuration.
    if (domain.configured && !Has(name) && !needed.contains(name) && !IsUsersOwn(name)) continue;
    std::erase_if(domain.changed, [&](const auto& change) {
      return ValueIn(entry, change.first) != ValueIn(domain.configured, change.first);
    });
    const bool made_at_run_time = !entry && !domain.configured;
    domain.configured = entry;
    InsertWithParents(needed, name);
    if (made_at_run_time || domain.frozen || !domain.changed.empty())
      kept.emplace(name, std::move(domain));
  }
  return kept;
}

absl::StatusOr<core::Plan> Baseline::With(const StoredDomains& stored,
                                          const std::vector<std::string>& present) const {
  std::set<std::string> names = names_;
  for (const auto& [name, domain] : stored) {
    if (domain.removed) names.erase(name);
  }
  for (const auto& [name, domain] : stored) {
    if (!domain.removed) InsertWithParents(names, name);
  }
  for (const std::string& name : present) {
    const bool holds_them = plan_.per_user && name == "users";
    if (holds_them || IsUsersOwn(name)) InsertWithParents(names, name);
  }

  core::Plan plan{.budgets = plan_.budgets, .timing = plan_.timing, .per_user = plan_.per_user};
  for (const std::string& name : names) {
    const auto found = stored.find(name);
    const StoredDomain record = found == stored.end() ? StoredDomain() : found->second;
    Values values = record.changed;
    values.merge(EntryOf(name).value_or(Values()));
    MB_ASSIGN_OR_RETURN(core::DomainChange settings, FromValues(values, uuids_));
    plan.domains[name] = {std::move(settings), record.frozen};
  }
  return plan;
}

}  // namespace mb::state
