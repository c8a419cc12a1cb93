#include "daemon/state/config_baseline.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "common/base/status_macros.h"
#include "daemon/core/model/access.h"
#include "daemon/core/model/domain_rules.h"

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

ConfigBaseline::ConfigBaseline(core::DesiredConfig desired, std::vector<std::string> uuids,
                               FileDetails file)
    : configured_(std::move(desired)),
      uuids_(std::move(uuids)),
      file_(std::move(file)),
      names_{core::kDefaultDomain} {
  for (const auto& [name, domain] : configured_.domains) InsertWithParents(names_, name);
}

std::optional<SettingValues> ConfigBaseline::EntryOf(const std::string& name) const {
  const auto found = configured_.domains.find(name);
  if (found == configured_.domains.end()) return std::nullopt;
  SettingValues entry = ToValues(found->second.settings, uuids_);
  if (const auto named = file_.devices.find(name); named != file_.devices.end()) {
    entry[kDevicesKey] = absl::StrJoin(named->second, ",");
  }
  return entry;
}

std::optional<SizeSpec> ConfigBaseline::MinOf(const std::string& name) const {
  const auto found = configured_.domains.find(name);
  return found == configured_.domains.end() ? std::nullopt : found->second.settings.min;
}

std::optional<SettingValues> ConfigBaseline::SettingsOf(const std::string& name) const {
  if (!IsUsersOwn(name)) return EntryOf(name);
  SettingValues settings = EntryOf(name).value_or(SettingValues());
  settings.merge(ToValues({.max = configured_.per_user->max}, uuids_));
  return settings;
}

bool ConfigBaseline::IsFormerParent(const std::string& name, const StoredDomain& record) const {
  return record.configured && !configured_.domains.contains(name);
}

bool ConfigBaseline::IsUsersOwn(const std::string& name) const {
  return configured_.per_user && core::HasPersonalName(name);
}

bool ConfigBaseline::HoldsUsers(const std::string& name) const {
  return configured_.per_user && name == core::kUsersDomain;
}

bool ConfigBaseline::IsSameEntry(const std::optional<SettingValues>& one,
                                 const std::optional<SettingValues>& other) const {
  if (!one || !other) return one.has_value() == other.has_value();
  return one->size() == other->size() &&
         std::all_of(one->begin(), one->end(), [&](const auto& setting) {
           return AgreeOn(setting.first, *one, *other, uuids_);
         });
}

StoredDomains ConfigBaseline::Reconcile(const StoredDomains& stored) const {
  StoredDomains kept;
  // What stays in any case. Children come first, and so can keep their parents.
  std::set<std::string> needed = {core::kDefaultDomain};
  auto next_entry = configured_.domains.rbegin();
  for (auto record = stored.rbegin(); record != stored.rend(); ++record) {
    const std::string& name = record->first;
    for (; next_entry != configured_.domains.rend() && next_entry->first > name; ++next_entry) {
      if (!stored.contains(next_entry->first)) InsertWithParents(needed, next_entry->first);
    }
    StoredDomain domain = record->second;
    std::optional<SettingValues> entry = EntryOf(name);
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
      return !AgreeOn(change.first, entry.value_or(SettingValues()),
                      domain.configured.value_or(SettingValues()), uuids_);
    });
    const bool made_at_run_time = !entry && !domain.configured;
    domain.configured = entry;
    InsertWithParents(needed, name);
    if (made_at_run_time || domain.frozen || !domain.changed.empty() ||
        (entry && !RestrictionsIn(*entry).empty())) {
      kept.emplace(name, std::move(domain));
    }
  }
  for (const auto& [name, configured] : configured_.domains) {
    const std::optional<SettingValues> entry = EntryOf(name);
    if (!RestrictionsIn(*entry).empty()) kept.emplace(name, StoredDomain{.configured = entry});
  }
  return kept;
}

absl::StatusOr<core::DesiredConfig> ConfigBaseline::WithChanges(
    const StoredDomains& stored, const std::vector<std::string>& present) const {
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

  core::DesiredConfig desired{.budgets = configured_.budgets,
                              .timing = configured_.timing,
                              .per_user = configured_.per_user,
                              .spill = configured_.spill};
  for (const std::string& name : names) {
    const auto found = stored.find(name);
    const StoredDomain record = found == stored.end() ? StoredDomain() : found->second;
    SettingValues values = record.changed;
    values.merge(EntryOf(name).value_or(record.configured.value_or(SettingValues())));
    MB_ASSIGN_OR_RETURN(core::DomainChange settings, FromValues(values, uuids_));
    desired.domains[name] = {std::move(settings), record.frozen};
  }
  return desired;
}

}  // namespace mb::state
