#include "daemon/state/domain_notes.h"

#include "absl/strings/str_join.h"

namespace mb::state {
namespace {

std::vector<DomainNotes::Override> OverridesOf(const SettingValues& changed,
                                               const SettingValues& configured,
                                               const std::vector<std::string>& uuids) {
  const auto differs = [&](const std::string& key) {
    return changed.contains(key) && !AgreeOn(key, changed, configured, uuids) &&
           ShowValue(key, changed) != ShowValue(key, configured);
  };
  // People do not write `restricted`. They see it as the meaning of two empty lists.
  const bool has_no_names = ShowValue(kUsersKey, configured) == ShowValue(kUsersKey, {}) &&
                            ShowValue(kGroupsKey, configured) == ShowValue(kGroupsKey, {});
  std::vector<DomainNotes::Override> overrides;
  for (const auto& [key, value] : changed) {
    const bool is_access = key == kUsersKey || key == kGroupsKey || key == kRestrictedKey;
    if (!differs(key) || (is_access && has_no_names) || key == kRestrictedKey) continue;
    overrides.push_back({key, ShowValue(key, configured)});
  }
  if (has_no_names && (differs(kUsersKey) || differs(kGroupsKey) || differs(kRestrictedKey))) {
    overrides.push_back({kUsersKey, configured.contains(kRestrictedKey) ? "none" : "anyone"});
  }
  return overrides;
}

std::vector<DomainNotes::DormantSetting> DormantSettingsOf(const core::DomainInfo& domain,
                                                           const DormantGuarantees& guarantees) {
  const core::DomainSettings& settings = domain.settings;
  std::vector<DomainNotes::DormantSetting> dormant;
  if (!settings.absent_devices.empty()) {
    dormant.push_back(
        {kDevicesKey, absl::StrJoin(settings.absent_devices, ","), "the device is absent"});
  } else if (!domain.has_device) {
    dormant.push_back({kDevicesKey,
                       settings.devices.empty() ? "all" : absl::StrJoin(settings.devices, ","),
                       "its parent has none of them"});
  }
  if (const auto found = guarantees.find(domain.name); found != guarantees.end()) {
    dormant.push_back({kMinKey, found->second.min.ToString(), found->second.reason});
  } else if (!domain.has_device && settings.min != SizeSpec()) {
    dormant.push_back({kMinKey, settings.min.ToString(), "the domain has no device"});
  }
  return dormant;
}

}  // namespace

DomainNotes NotesOn(const core::DomainInfo& domain, const ConfigBaseline& baseline,
                    const StoredDomains& stored, const DormantGuarantees& dormant) {
  DomainNotes notes{.dormant = DormantSettingsOf(domain, dormant)};
  const auto record = stored.find(domain.name);
  if (record == stored.end() || domain.job || domain.retired) return notes;
  notes.former_parent =
      baseline.IsFormerParent(domain.name, record->second) && !record->second.configured->empty();
  if (const std::optional<SettingValues> configured = baseline.SettingsOf(domain.name)) {
    notes.overrides = OverridesOf(record->second.changed, *configured, baseline.uuids());
  }
  return notes;
}

}  // namespace mb::state
