#include "daemon/state/baseline.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "daemon/core/access.h"
#include "daemon/core/domain_rules.h"

namespace mb::state {
namespace {

bool HasChildIn(const std::set<std::string>& names, const std::string& parent) {
  const std::string prefix = parent + "/";
  const auto next = names.lower_bound(prefix);
  return next != names.end() && next->starts_with(prefix);
}

void InsertWithParents(std::set<std::string>& names, std::string name) {
  while (!name.empty() && names.insert(name).second) name = core::ParentName(name);
}

}  // namespace

Baseline::Baseline(core::Plan plan, std::vector<std::string> uuids, FileDetails file)
    : plan_(std::move(plan)),
      uuids_(std::move(uuids)),
      file_(std::move(file)),
      names_{core::kDefaultDomain} {
  for (const auto& [name, domain] : plan_.domains) InsertWithParents(names_, name);
}

std::optional<Values> Baseline::EntryOf(const std::string& name) const {
  const auto found = plan_.domains.find(name);
  if (found == plan_.domains.end()) return std::nullopt;
  Values entry = ToValues(found->second.settings, uuids_);
  if (const auto named = file_.devices.find(name); named != file_.devices.end()) {
    entry[kDevicesKey] = absl::StrJoin(named->second, ",");
  }
  return entry;
}

std::optional<SizeSpec> Baseline::MinOf(const std::string& name) const {
  const auto found = plan_.domains.find(name);
  return found == plan_.domains.end() ? std::nullopt : found->second.settings.min;
}

std::optional<Values> Baseline::SettingsOf(const std::string& name) const {
  if (!IsUsersOwn(name)) return EntryOf(name);
  Values settings = EntryOf(name).value_or(Values());
  settings.merge(ToValues({.max = plan_.per_user->max}, uuids_));
  return settings;
}

bool Baseline::IsFormerParent(const std::string& name, const StoredDomain& record) const {
  return record.configured && !plan_.domains.contains(name);
}

bool Baseline::IsUsersOwn(const std::string& name) const {
  return plan_.per_user && core::HasPersonalName(name);
}

bool Baseline::HoldsUsers(const std::string& name) const {
  return plan_.per_user && name == core::kUsersDomain;
}

bool Baseline::IsSameEntry(const std::optional<Values>& one,
                           const std::optional<Values>& other) const {
  if (!one || !other) return one.has_value() == other.has_value();
  return one->size() == other->size() &&
         std::all_of(one->begin(), one->end(), [&](const auto& setting) {
           return AgreeOn(setting.first, *one, *other, uuids_);
         });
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
    std::optional<Values> entry = EntryOf(name);
    if (domain.removed) {
      if (!Has(name)) continue;
      if (IsSameEntry(entry, domain.configured) && !needed.contains(name)) {
        domain.configured = entry;
        kept.emplace(name, std::move(domain));
      } else {
        InsertWithParents(needed, name);
      }
      continue;
    }
    if (domain.configured && !entry && !IsUsersOwn(name)) {
      if (HasChildIn(needed, name) || HasChildIn(names_, name) || HoldsUsers(name)) {
        // The domains below it must not lose the cap, the devices and the lists that it gave them.
        entry = RestrictionsIn(*domain.configured);
      } else if (name != core::kDefaultDomain) {
        continue;  // Its changes go with a domain that was taken out of the configuration.
      }
    }
    std::erase_if(domain.changed, [&](const auto& change) {
      return !AgreeOn(change.first, entry.value_or(Values()), domain.configured.value_or(Values()),
                      uuids_);
    });
    const bool made_at_run_time = !entry && !domain.configured;
    domain.configured = entry;
    InsertWithParents(needed, name);
    if (made_at_run_time || domain.frozen || !domain.changed.empty() ||
        (entry && !RestrictionsIn(*entry).empty())) {
      kept.emplace(name, std::move(domain));
    }
  }
  for (const auto& [name, planned] : plan_.domains) {
    const std::optional<Values> entry = EntryOf(name);
    if (!RestrictionsIn(*entry).empty()) kept.emplace(name, StoredDomain{.configured = entry});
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
    if (HoldsUsers(name) || IsUsersOwn(name)) InsertWithParents(names, name);
  }

  core::Plan plan{.budgets = plan_.budgets, .timing = plan_.timing, .per_user = plan_.per_user};
  for (const std::string& name : names) {
    const auto found = stored.find(name);
    const StoredDomain record = found == stored.end() ? StoredDomain() : found->second;
    Values values = record.changed;
    values.merge(EntryOf(name).value_or(record.configured.value_or(Values())));
    MB_ASSIGN_OR_RETURN(core::DomainChange settings, FromValues(values, uuids_));
    plan.domains[name] = {std::move(settings), record.frozen};
  }
  return plan;
}

}  // namespace mb::state
